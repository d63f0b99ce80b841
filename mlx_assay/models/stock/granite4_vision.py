"""Granite 4 Vision: mlx-vlm's tower has one activation, whatever the config names."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import Fixes


def deviations(config: Config) -> Iterator[Deviation]:
    if (config.get("vision_config") or {}).get("hidden_act") != "quick_gelu":
        yield Deviation("gelu-form", "mlx-vlm", "runs GELU's sigmoid form in the tower, and PyTorch another")


FIXES = Fixes(deviations=deviations)
