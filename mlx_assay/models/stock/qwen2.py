"""Qwen2: mlx-lm ignores the window, which its Llama applies."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes, mixed_window, upper_window
from mlx_assay.transforms import Transform
from mlx_assay.transforms.retype import as_llama


def repair(config: Config) -> Transform | None:
    return as_llama(config, window, qkv_bias=True) if (window := mixed_window(config)) else None


FIXES = Fixes(
    deviations=upper_window,
    overrides=("sliding-window",),
    repair=repair,
    mends=("sliding-window",),
    splits=True,
)
