"""Granite MoE Hybrid: mlx-lm reads the layers' kinds under their earlier names."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import (
    Fixes,
)


def spell(config: Config) -> Config:
    names = {"linear_attention": "mamba", "full_attention": "attention"}
    return {"layer_types": [names.get(kind, kind) for kind in config["layer_types"]]}


FIXES = Fixes(spell=spell)
