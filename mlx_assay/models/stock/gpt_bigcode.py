"""GPT-BigCode: mlx-lm needs the MLP's width, and runs the exact GELU."""

from functools import partial

from mlx_assay.models.fixes import (
    Fixes,
    fixed_gelu,
    unless_given,
)

FIXES = Fixes(
    spell=lambda config: unless_given(config, n_inner=4 * config["n_embd"]),
    deviations=partial(fixed_gelu, form="exact"),
    overrides=("activation",),
)
