"""A tiny random checkpoint of any family, with the parts that its default config switches off switched on."""

import copy
import dataclasses

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests import tiny

LAYERS = 4
MIXED = ["sliding_attention", "full_attention"] * 2
# Each family takes the keys that its config has.
_SIZES = {
    0: "bos_token_id num_nextn_predict_layers num_mtp_layers",
    1: "eos_token_id n_shared_experts num_shared_experts moe_num_shared_experts first_k_dense_replace "
    "num_dense_layers n_group topk_group num_expert_group n_groups",
    2: "pad_token_id num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk "
    "max_window_layers linear_num_key_heads index_n_heads",
    4: "num_attention_heads n_head n_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_heads linear_num_value_heads num_sliding_attention_heads num_heads mamba_n_heads "
    "mamba_num_heads num_hidden_layers n_layer n_layers",
    8: "mamba_dt_rank time_step_rank laurel_rank",
    16: "sliding_window attention_window_size attention_chunk_size head_dim global_head_dim rotary_dim "
    "qk_rope_head_dim qk_nope_head_dim chunk_size mamba_chunk_size floor_scale hidden_size_per_layer_input "
    "query_pre_attn_scalar",
    32: "kv_lora_rank q_lora_rank v_head_dim index_head_dim linear_head_dim linear_key_head_dim "
    "linear_value_head_dim mamba_d_state ssm_state_size state_size",
    48: "mamba_d_head mamba_head_dim",
    # Not a square, whose root would hide how it is rounded.
    96: "hidden_size n_embd d_model lru_width",
    64: "moe_intermediate_size expert_ffn_hidden_size moe_hidden_size shared_expert_intermediate_size "
    "shared_intermediate_size share_expert_dim moe_shared_expert_intermediate_size",
    128: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_hidden_size",
    192: "mamba_d_ssm",
    320: "vocab_size vocab_size_per_layer_input",
}
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_LATENT = {"num_key_value_heads": 4}
_GEMMA4 = {"layer_types": MIXED, "global_head_dim": 32}
OVERRIDES = {
    "bailing_hybrid": _LATENT | {"layer_group_size": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 500.0},
        "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "gemma3_text": {"layer_types": MIXED},
    "gemma3n_text": {"layer_types": MIXED, "num_kv_shared_layers": 2},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "position_embedding_type": "rope"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": _LATENT | {"num_layers": 2, "zero_expert_num": 2},
    "gpt_neox": {"intermediate_size": 384},
    "mimo_v2_flash": {"head_dim": 24},
    **{name: {"head_dim": 24} for name in ("exaone", "helium", "internlm3", "mixtral")},
    "mamba2": {"head_dim": 48},
    "minicpm3": _LATENT | {"v_head_dim": 24},
    "recurrent_gemma": {"num_key_value_heads": 1, "head_dim": 24},
    "olmo3": {"layer_types": MIXED},
    "kimi_linear": _LATENT | {"layer_types": ["linear_attention", "full_attention"] * 2, "q_lora_rank": None},
    **dict.fromkeys(
        ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "mistral4"), _LATENT
    ),
}


def tiny_config(model_type, **overrides):
    """A RoPE base far from any default, and windows shorter than `tiny.IDS`, show a key that is lost."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    values = {key: size for key, size in SIZES.items() if key in defaults}
    if defaults.get("sliding_window") is None:
        values.pop("sliding_window", None)
    values = copy.deepcopy(values | OVERRIDES.get(model_type, {}) | overrides)
    config = config_class(**copy.deepcopy(values))
    if rope := getattr(config, "rope_parameters", None):
        kinds = [kind for kind in rope.values() if isinstance(kind, dict)] or [rope]
        for index, kind in enumerate(kinds):
            kind["rope_theta"] = 500.0 + 200 * index * (model_type != "olmo3")
    return config


def is_text_family(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    return "vision_config" not in config_class.sub_configs and model_type not in ("pixtral", "step3p5")


def save_family(folder, model_type, **overrides):
    config = tiny_config(model_type, **overrides)
    name = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    name = name or type(config).__name__.replace("Config", "ForCausalLM")
    torch.manual_seed(0)
    model = getattr(transformers, name)._from_config(config, attn_implementation="eager")
    tiny.randomize(model).eval().save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return model


def as_transformers_4(config):
    """The older RoPE keys, and no key whose value is the family's default, as older releases wrote it."""
    config_class = transformers.CONFIG_MAPPING[config["model_type"]]
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    older = {key: value for key, value in config.items() if key not in defaults or value != defaults[key]}
    older["torch_dtype"] = older.pop("dtype")
    if "rope_theta" in (rope := dict(older.get("rope_parameters") or {})):
        del older["rope_parameters"]
        older |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        older["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        if config["model_type"] == "gpt_neox":
            older |= {
                "rotary_emb_base": older.pop("rope_theta"),
                "rotary_pct": older.pop("partial_rotary_factor"),
            }
    return older
