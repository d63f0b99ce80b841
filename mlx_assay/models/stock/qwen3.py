"""Qwen3: mlx-lm ignores the window. Its Laguna, with no gates and no experts, is Qwen3 with one."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes, mixed_window, upper_window
from mlx_assay.transforms import Transform
from mlx_assay.transforms.retype import as_laguna


def repair(config: Config) -> Transform | None:
    dense = {"mlp_layer_types": ["dense"] * config["num_hidden_layers"]}
    return as_laguna(config, window | dense) if (window := mixed_window(config)) else None


FIXES = Fixes(
    deviations=upper_window,
    overrides=("sliding-window",),
    repair=repair,
    mends=("sliding-window",),
    splits=True,
)
