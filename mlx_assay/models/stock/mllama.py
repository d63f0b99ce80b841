"""Llama 3.2 Vision: mlx-vlm is right with a picture, and wrong without one."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import Fixes


def deviations(config: Config) -> Iterator[Deviation]:
    words = "runs the cross-attention layers on a prompt with no picture, and PyTorch skips them"
    yield Deviation("cross-attention", "mlx-vlm", words)


FIXES = Fixes(deviations=deviations)
