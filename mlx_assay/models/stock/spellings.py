"""Write into a config what mlx-lm needs and transformers leaves out, derives, or calls by another name."""

import dataclasses
from collections.abc import Callable

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.errors import InputError
from mlx_assay.models.config import portable_config
from mlx_assay.upstream.mlx_lm_definitions import TEXT_HALVES, arguments
from mlx_assay.upstream.source_text import transformers_defaults

# What transformers fixes in code. The definitions that demand these keys have no other use for them.
_FIXED = {
    "rope_scaling": None,
    "mlp_bias": False,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
    "partial_rotary_factor": 1.0,
}


def stock_config(checkpoint: Checkpoint) -> Config:
    config = portable_config(checkpoint)
    # An MLX folder has mlx-lm's spelling, and its defaults, already.
    if checkpoint.is_mlx:
        return config
    if isinstance(text := config.get("text_config"), dict) and isinstance(text.get("model_type"), str):
        config["text_config"] = _spelled(text)
    config = _spelled(config)
    return config | {"model_type": TEXT_HALVES.get(config["model_type"], config["model_type"])}


def _spelled(config: Config) -> Config:
    model_type = config["model_type"]
    known = _with_defaults(config)
    if model_type in _FAMILIES:
        config = config | _FAMILIES[model_type](known)
    fields = arguments(config)
    # Without a list of its own, as for the text half of a vision model, the definition gets every default.
    if not fields or "text_config" in fields:
        return {key: value for key, value in known.items() if value is not None} | config
    derived = {}
    if isinstance(heads := known.get("num_attention_heads"), int) and "hidden_size" in known:
        derived = {"head_dim": known["hidden_size"] // heads, "num_key_value_heads": heads}
    added = {}
    for key, field in fields.items():
        is_required = field.default is field.default_factory is dataclasses.MISSING
        if config.get(key) is not None:
            if field.type in (int, float, bool) and isinstance(config[key], str) and config[key] != "auto":
                raise ValueError(f"{key} is the text {config[key][:40]!r}")
        elif key not in config and known.get(key) is not None:
            added[key] = known[key]
        elif key in derived and field.default is not None and transformers_defaults(model_type):
            added[key] = derived[key]
        elif is_required and key in _FIXED | known:
            added[key] = (_FIXED | known)[key]
    return config | added


def _with_defaults(config: Config) -> Config:
    """The config as transformers sees it: with its defaults, and each value under every name for it."""
    defaults = dict(transformers_defaults(config["model_type"]))
    aliases, theta = defaults.pop("attribute_map", {}), defaults.pop("default_theta", 10000.0)
    known = {aliases.get(key, key): value for key, value in (*defaults.items(), *config.items())}
    known |= {alias: known[name] for alias, name in aliases.items() if name in known} | config
    if "rope_parameters" in defaults and not isinstance(theta, dict):
        known.setdefault("rope_theta", theta)
    return known


def _are(config: Config, key: str, kind: str) -> list[bool]:
    return [entry == kind for entry in config.get(key) or ()]


def _unless_given(config: Config, **values: object) -> Config:
    return {key: value for key, value in values.items() if config.get(key) is None}


def _head_dim(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _dense_layers(config: Config) -> Config:
    dense = _are(config, "mlp_layer_types", "dense")
    return {"first_k_dense_replace": sum(dense)} if dense else {}


def _period(config: Config) -> Config:
    """These definitions put a full layer at the end of each period, and ignore layer_types."""
    full = _are(config, "layer_types", "full_attention")
    if not full:
        return {}
    period = full.index(True) + 1 if any(full) else len(full) + 1
    if full != [(index + 1) % period == 0 for index in range(len(full))] or not any(full):
        raise InputError(f"mlx-lm's {config['model_type']} needs a full-attention layer at even intervals.")
    return {"sliding_window_pattern": period}


def _rope_parameters(config: Config) -> Config:
    """For definitions that read only transformers 5's keys."""
    flat = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    return _unless_given(
        config, rope_parameters=(config.get("rope_scaling") or {"rope_type": "default"}) | flat
    )


def _deepseek_v2(config: Config) -> Config:
    """It always takes YaRN, which a factor of 1 switches off."""
    return _unless_given(config, rope_scaling={"type": "yarn", "rope_type": "yarn", "factor": 1.0})


def _exaone4(config: Config) -> Config:
    sliding, pattern = _are(config, "layer_types", "sliding_attention"), config["sliding_window_pattern"]
    if not config.get("sliding_window") or (sliding and not any(sliding)):
        return {"sliding_window_pattern": None}
    if isinstance(pattern, str):
        return {}
    return {
        "sliding_window_pattern": "".join("GL"[is_local] for is_local in sliding) or "L" * (pattern - 1) + "G"
    }


def _gemma4(config: Config) -> Config:
    full: Config = next(iter((config.get("per_layer_config") or {}).values()), {})
    names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    cap = {"final_logit_softcapping": config.get("final_logit_softcapping")}
    return cap | {names[key]: value for key, value in full.items() if key in names}


def _gpt_neox(config: Config) -> Config:
    if not config.get("rope_parameters"):
        return _unless_given(config, rotary_emb_base=10000, rotary_pct=0.25)
    return {"rotary_emb_base": config["rope_theta"], "rotary_pct": config.get("partial_rotary_factor", 0.25)}


def _granite_hybrid(config: Config) -> Config:
    names = {"linear_attention": "mamba", "full_attention": "attention"}
    return {"layer_types": [names.get(kind, kind) for kind in config["layer_types"]]}


def _kimi_linear(config: Config) -> Config:
    linear = _are(config, "layer_types", "linear_attention")
    settings = {
        "kda_layers": [number for number, is_linear in enumerate(linear, 1) if is_linear],
        "full_attn_layers": [number for number, is_linear in enumerate(linear, 1) if not is_linear],
        "num_heads": config["linear_num_heads"],
        "head_dim": config["linear_head_dim"],
        "short_conv_kernel_size": config["linear_conv_kernel_dim"],
    }
    given = _unless_given(config, linear_attn_config=settings, rope_theta=10000.0, mla_use_nope=True)
    return given | _dense_layers(config)


def _mimo_v2(config: Config) -> Config:
    if "hybrid_layer_pattern" in config:
        # Its authors count the tokens before the query, and mlx-lm counts the query too.
        return {"sliding_window_size": config["sliding_window_size"] + 1}
    return {
        "hybrid_layer_pattern": list(map(int, _are(config, "layer_types", "sliding_attention"))),
        "moe_layer_freq": list(map(int, _are(config, "mlp_layer_types", "sparse"))),
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "sliding_window_size": config["sliding_window"],
        "n_shared_experts": None,
        "layernorm_epsilon": config["rms_norm_eps"],
        "swa_rope_theta": config["rope_local_base_freq"],
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        **{f"swa_{key}": config[key] for key in ("num_attention_heads", "head_dim", "v_head_dim")},
    }


def _minicpm3(config: Config) -> Config:
    """It always takes LongRoPE, which factors of 1 over the whole context switch off."""
    ones = [1.0] * (config["qk_rope_head_dim"] // 2)
    plain = {"type": "longrope", "rope_type": "longrope", "short_factor": ones, "long_factor": ones}
    context = {"original_max_position_embeddings": config["max_position_embeddings"]}
    # It scales the logits only for a head of their own, so a tied model gets a copy of its embedding.
    return _unless_given(config, rope_scaling=plain | context) | {"tie_word_embeddings": False}


def _minimax(config: Config) -> Config:
    if any(_are(config, "layer_types", "linear_attention")) or 0 in config.get("attn_type_list", ()):
        raise InputError("mlx-lm's minimax is MiniMax-M2, and lacks this model's lightning attention.")
    rotated = int(_head_dim(config) * config.get("partial_rotary_factor", 1.0))
    return _unless_given(config, rotary_dim=rotated, shared_intermediate_size=0)


_FAMILIES: dict[str, Callable[[Config], Config]] = {
    "apertus": lambda config: _unless_given(config, post_norm=False, qk_norm=True),
    "bailing_hybrid": lambda config: (
        {
            "architectures": ["BailingMoeV3ForCausalLM"],
            "moe_shared_expert_intermediate_size": config["moe_intermediate_size"],
        }
        if config.get("architectures") == ["BailingHybridForCausalLM"]
        else {}
    ),
    "cohere2": _period,
    "deepseek_v2": _deepseek_v2,
    "deepseek_v32": _dense_layers,
    "exaone4": _exaone4,
    "exaone_moe": lambda config: _unless_given(
        config, is_moe_layer=_are(config, "mlp_layer_types", "sparse")
    ),
    "gemma3_text": _period,
    "gemma4_text": _gemma4,
    "gemma4_unified_text": _gemma4,
    "glm4_moe_lite": _dense_layers,
    "glm_moe_dsa": lambda config: _dense_layers(config) | _rope_parameters(config),
    "gpt2": lambda config: _unless_given(config, n_ctx=config["n_positions"]),
    "gpt_bigcode": lambda config: _unless_given(config, n_inner=4 * config["n_embd"]),
    "gpt_neox": _gpt_neox,
    "granitemoehybrid": _granite_hybrid,
    "kimi_linear": _kimi_linear,
    "lfm2": lambda config: _unless_given(config, block_dim=config["hidden_size"]),
    "longcat_flash": lambda config: _unless_given(
        config,
        attention_method="MLA",
        zero_expert_type="identity",
        mla_scale_q_lora=True,
        mla_scale_kv_lora=True,
    ),
    "mamba2": lambda config: _unless_given(
        config, intermediate_size=config["expand"] * config["hidden_size"]
    ),
    "mimo_v2_flash": _mimo_v2,
    "minicpm3": _minicpm3,
    "minimax": _minimax,
    "minimax_m2": _minimax,
    **dict.fromkeys(("ministral3", "mistral4", *TEXT_HALVES), _rope_parameters),
}
