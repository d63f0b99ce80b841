"""Where mlx-lm's definition departs from transformers', and no config can mend it."""

import math
from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import SMALL_ERROR, Deviation
from mlx_assay.upstream.mlx_lm_definitions import keys_used
from mlx_assay.upstream.source_text import transformers_defaults

# Whether the definition runs GELU's tanh form, whatever the config says.
_OWN_GELU = {"gemma": False, "gpt_bigcode": False, "starcoder2": False, "gpt_neox": True}
_ALWAYS = {
    "ernie4_5_moe": "drops the router's e_score_correction_bias, and so may choose other experts",
    "jamba": "scales the chosen experts' weights to sum to 1, and PyTorch does not",
}
_WINDOW_KEYS = {"sliding_window", "sliding_window_size"}
_SCALING_KEYS = {"rope_scaling", "rope_parameters"}
_ONLY_SCALING = {"deepseek_v2": "yarn", "minicpm3": "longrope"}
_THETA_KEYS = {"attn_config", "rope_theta", "rope_parameters", "rotary_emb_base"}
_PARTIAL_KEYS = {"partial_rotary_factor", "rope_parameters", "rotary_dim", "rotary_pct"}


def differences(config: Config) -> list[Deviation]:
    """Some show only in long texts, which a comparison may never reach."""
    return [d if isinstance(d, Deviation) else Deviation("other", "mlx-lm", d) for d in _found(config)]


def _found(config: Config) -> Iterator[Deviation | str]:
    if "text_config" in config:
        return
    model_type, used = config["model_type"], keys_used(config)
    defaults = transformers_defaults(model_type)
    if model_type in _ALWAYS:
        yield _ALWAYS[model_type]
    yield from (Deviation("rounding", "mlx-lm", w, 0, SMALL_ERROR) for w in _small_ones(defaults | config))
    if "rope_parameters" in defaults and not used & _THETA_KEYS and config.get("rope_theta", 1e4) != 1e4:
        yield "ignores rope_theta, and takes 10,000"
    # This one takes a window only from layer_types.
    reads_window = used & _WINDOW_KEYS and (model_type != "ministral3" or config.get("layer_types"))
    if "sliding_window" in defaults and not reads_window and (window := _window(defaults | config)):
        yield Deviation("sliding-window", "mlx-lm", "ignores this model's sliding window", window)
    if isinstance(scaling := config.get("rope_scaling"), dict) and "rope_parameters" in defaults:
        kind = scaling.get("rope_type") or scaling.get("type") or "default"
        if kind != "default" and not (used & _SCALING_KEYS and kind == _ONLY_SCALING.get(model_type, kind)):
            yield f"ignores this model's {kind} RoPE scaling"
        elif kind == "longrope" and scaling.get("short_factor") != scaling.get("long_factor"):
            yield "uses LongRoPE's long factors for short texts too"
        elif kind == "yarn" and (scaling.get("attention_factor") or scaling.get("truncate") is False):
            yield "ignores YaRN's attention_factor and truncate"
    rotated = 0.5 if model_type == "recurrent_gemma" else 1
    if config.get("partial_rotary_factor") not in (None, rotated) and not used & _PARTIAL_KEYS:
        yield f"ignores partial_rotary_factor, and takes {rotated}"
    for key in ("hidden_act", "hidden_activation", "activation_function"):
        usual = defaults.get(key)
        if usual and key not in used and config.get(key) not in (None, usual) and model_type not in _OWN_GELU:
            yield f"runs {usual} in place of this model's {config[key]}"


def _small_ones(config: Config) -> Iterator[str]:
    """These move the logits by less than running in bfloat16 does."""
    model_type, hidden = config["model_type"], config.get("hidden_size")
    if model_type in _OWN_GELU:
        # transformers takes Gemma's "gelu" for the tanh form.
        is_tanh = model_type == "gemma" or "gelu" not in (
            config.get("hidden_act"),
            config.get("activation_function"),
        )
        if is_tanh != _OWN_GELU[model_type]:
            yield f"runs GELU's {'exact' if is_tanh else 'tanh'} form in place of the other"
    if model_type == "nanochat" and config.get("rms_norm_eps", 1e-5) != 1e-5:
        yield "ignores rms_norm_eps, and takes 1e-5"
    if (
        model_type in ("gemma3_text", "recurrent_gemma")
        and type(hidden) is int
        and math.isqrt(hidden) ** 2 != hidden
    ):
        yield "rounds the embedding's scale differently from PyTorch in float32"


def _window(config: Config) -> int | None:
    """The window, if some layer has it and the context is longer."""
    window, kinds = config["sliding_window"], config.get("layer_types")
    context = config.get("max_position_embeddings")
    slides = (
        "sliding_attention" in kinds if isinstance(kinds, list) else config.get("use_sliding_window", True)
    )
    return (
        window
        if slides and type(window) is int and window < (context if type(context) is int else math.inf)
        else None
    )
