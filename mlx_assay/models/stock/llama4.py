"""Llama 4: mlx-vlm needs a key that transformers has dropped, and its tower has another activation."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import Fixes, with_keys


def spelled(config: Config) -> Config:
    return with_keys(config, "vision_config", vision_feature_layer=-1)


def deviations(config: Config) -> Iterator[Deviation]:
    yield Deviation(
        "gelu-form", "mlx-vlm", "runs GELU's sigmoid form in the tower, and PyTorch the exact one"
    )


FIXES = Fixes(spell_for_vlm=spelled, deviations=deviations)
