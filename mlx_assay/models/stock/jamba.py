"""Jamba: mlx-lm weighs the experts differently."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import (
    Fixes,
)


def deviations(config: Config) -> Iterator[Deviation]:
    words = "scales the chosen experts' weights to sum to 1, and PyTorch does not"
    yield Deviation("expert-weights", "mlx-lm", words)


FIXES = Fixes(deviations=deviations)
