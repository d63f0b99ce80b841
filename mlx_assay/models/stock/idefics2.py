"""Idefics2: mlx-vlm's tower departs in its positions and its activation."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import Fixes


def deviations(config: Config) -> Iterator[Deviation]:
    words = "gives a picture's patches other positions than PyTorch does, and another form of GELU"
    yield Deviation("image-positions", "mlx-vlm", words)


FIXES = Fixes(deviations=deviations)
