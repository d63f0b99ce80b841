"""GPT-NeoX: mlx-lm reads the original RoPE keys and head name, and runs GELU's tanh form."""

from functools import partial

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import (
    Fixes,
    fixed_gelu,
    unless_given,
)


def spell(config: Config) -> Config:
    if not config.get("rope_parameters"):
        return unless_given(config, rotary_emb_base=10000, rotary_pct=0.25)
    return {"rotary_emb_base": config["rope_theta"], "rotary_pct": config.get("partial_rotary_factor", 0.25)}


FIXES = Fixes(
    spell=spell,
    renames={r"\.lm_head\.": ".embed_out."},
    deviations=partial(fixed_gelu, form="tanh"),
    overrides=("activation",),
)
