"""HunyuanOCR: mlx-vlm knows its tower, and its RoPE's sections, by the names that they were released with."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import Fixes, tower_named_as_model


def spelled(config: Config) -> Config:
    text = config.get("text_config") or {}
    if "mrope_section" in (rope := text.get("rope_scaling") or {}):
        config = config | {
            "text_config": text | {"rope_scaling": rope | {"xdrope_section": rope["mrope_section"]}}
        }
    return tower_named_as_model(config)


def deviations(config: Config) -> Iterator[Deviation]:
    words = "resamples the tower's position embedding to a size 0.1 larger than PyTorch does"
    yield Deviation("image-positions", "mlx-vlm", words)


FIXES = Fixes(spell_for_vlm=spelled, deviations=deviations)
