"""RecurrentGemma: mlx-lm rounds one constant, and always rotates half of each head."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import (
    Fixes,
    rounded_embedding_scale,
)


def deviations(config: Config) -> Iterator[Deviation]:
    yield from rounded_embedding_scale(config)
    if config.get("partial_rotary_factor") not in (None, 0.5):
        yield Deviation("partial-rotary", "mlx-lm", "ignores partial_rotary_factor, and takes 0.5")


FIXES = Fixes(deviations=deviations, overrides=("partial-rotary",))
