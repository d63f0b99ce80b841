"""Ministral 3: mlx-lm reads only `rope_parameters`, and takes a window only from `layer_types`."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import (
    Fixes,
    nested_rope,
    sliding_window,
)


def deviations(config: Config) -> Iterator[Deviation]:
    if not config.get("layer_types"):
        yield from sliding_window(config)


FIXES = Fixes(spell=nested_rope, deviations=deviations)
