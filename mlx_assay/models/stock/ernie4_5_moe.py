"""ERNIE 4.5 MoE: mlx-lm routes differently."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import (
    Fixes,
)


def deviations(config: Config) -> Iterator[Deviation]:
    words = "drops the router's e_score_correction_bias, and so may choose other experts"
    yield Deviation("router-bias", "mlx-lm", words)


FIXES = Fixes(deviations=deviations)
