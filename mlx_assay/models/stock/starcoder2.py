"""StarCoder2: mlx-lm runs the exact GELU."""

from functools import partial

from mlx_assay.models.fixes import (
    Fixes,
    fixed_gelu,
)

FIXES = Fixes(deviations=partial(fixed_gelu, form="exact"), overrides=("activation",))
