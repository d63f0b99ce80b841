"""Write into a config what mlx-lm needs and transformers leaves out, derives, or calls by another name."""

import dataclasses

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.models.config import portable_config
from mlx_assay.models.fixes import fixes_for
from mlx_assay.models.layouts import is_draft
from mlx_assay.upstream.mlx_lm.definitions import TEXT_HALVES, arguments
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
    """The config that the folder gets, from which mlx-lm builds the model that transformers builds."""
    config = portable_config(checkpoint)
    # An MLX folder has mlx-lm's spelling, and its defaults, already.
    if not checkpoint.is_mlx:
        if isinstance(text := config.get("text_config"), dict) and isinstance(text.get("model_type"), str):
            config["text_config"] = _spelled(text)
        config = _spelled(config)
    config["model_type"] = TEXT_HALVES.get(config["model_type"], config["model_type"])
    # The whole model's config class fails on this key, and with it the tokenizer. mlx-lm reads the newer one.
    if config["model_type"] in TEXT_HALVES.values() and config.get("rope_parameters"):
        config.pop("rope_scaling", None)
    if not checkpoint.is_mlx and any(is_draft(name, config) for name in checkpoint.tensors):
        keys = fixes_for(checkpoint.config["model_type"]).spell_for_drafts(_with_defaults(config))
        config = {
            key: value for key, value in (config | keys).items() if value is not None or key not in keys
        }
        # mlx-vlm opens the type of a whole model only with the decoder's settings nested.
        if config["model_type"] in TEXT_HALVES.values() and "text_config" not in config:
            config["text_config"] = config | {"model_type": f"{config['model_type']}_text"}
    return config


def _spelled(config: Config) -> Config:
    """The config with its family's own fixes, and a value for each further key that the definition takes."""
    model_type = config["model_type"]
    known = _with_defaults(config)
    config = config | fixes_for(model_type).spell(known)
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
