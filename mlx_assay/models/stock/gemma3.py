"""Gemma 3 with its tower: mlx-vlm rounds one constant."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import SMALL_ERROR, Deviation
from mlx_assay.models.fixes import (
    Fixes,
)


def deviations(config: Config) -> Iterator[Deviation]:
    words = "rounds the embedding's scale to bfloat16"
    yield Deviation("embedding-scale", "mlx-vlm", words, tolerance=SMALL_ERROR)


FIXES = Fixes(deviations=deviations)
