"""Gemma 4's text model: mlx-lm has keys of its own for the full-attention layers."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import (
    Fixes,
)


def full_layers(config: Config) -> Config:
    full: Config = next(iter((config.get("per_layer_config") or {}).values()), {})
    names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    return {names[key]: value for key, value in full.items() if key in names}


def spell(config: Config) -> Config:
    return {"final_logit_softcapping": config.get("final_logit_softcapping")} | full_layers(config)


FIXES = Fixes(spell=spell)
