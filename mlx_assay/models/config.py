"""Rewrite a transformers config so that stock MLX runtimes read it as transformers does."""

import copy

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.tied import TIE, has_head
from mlx_assay.transforms.transform import REPAIRED_FROM
from mlx_assay.upstream.source_text import config_class_mentions, transformers_defaults


def portable_config(checkpoint: Checkpoint) -> Config:
    config = copy.deepcopy(checkpoint.config)
    config.pop("_name_or_path", None)
    for section in (config, config.get("text_config")):
        if isinstance(section, dict) and REPAIRED_FROM not in config:
            _spell_out_rope(section)
    config.setdefault(TIE, is_tied(checkpoint))
    return config


def is_tied(checkpoint: Checkpoint) -> bool:
    """mlx-lm's default often differs from transformers'. Without either, the tensors tell."""
    config, text = checkpoint.config, checkpoint.config.get("text_config")
    if given := [part[TIE] for part in (config, text) if isinstance(part, dict) and TIE in part]:
        return any(given)
    headless = not has_head(checkpoint.tensors)
    if checkpoint.is_mlx or text:
        return headless
    return transformers_defaults(str(config.get("model_type"))).get(TIE, headless)


def _spell_out_rope(config: Config) -> None:
    """transformers 5 writes `rope_parameters`, which most of mlx-lm ignores. Write the older keys too."""
    nested, model_type = config.get("rope_parameters"), str(config.get("model_type"))
    # Where each kind of layer has its own settings, a flat rope_scaling replaces them all in transformers,
    # and then the tokenizer does not load. Only families that once had that key know what it means.
    by_layer = isinstance(nested, dict) and any(isinstance(part, dict) for part in nested.values())
    takes_flat = not (by_layer and transformers_defaults(model_type)) or config_class_mentions(
        model_type, "rope_scaling"
    )
    if not takes_flat:
        config.pop("rope_scaling", None)
    rope = config.get("rope_scaling") or nested
    if not isinstance(rope, dict):
        return
    if isinstance(local := rope.get("sliding_attention"), dict) and "rope_theta" in local:
        config["rope_local_base_freq"] = local["rope_theta"]
    scaling = dict(rope.get("full_attention") or rope)
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    # Proportional RoPE reads its share from among its own settings.
    is_own = kind == "proportional" and takes_flat
    for key in ("rope_theta",) if is_own else ("rope_theta", "partial_rotary_factor"):
        if scaling.get(key) is not None:
            config[key] = scaling.pop(key)
    if kind != "default" and takes_flat:
        config["rope_scaling"] = scaling | {"type": kind, "rope_type": kind}
