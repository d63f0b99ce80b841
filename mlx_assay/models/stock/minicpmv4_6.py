"""MiniCPM-V 4.6: mlx-vlm's model needs each picture's bounds, and without them it sees no picture."""

from mlx_assay.models.fixes import Fixes

FIXES = Fixes(has_own_inputs=True)
