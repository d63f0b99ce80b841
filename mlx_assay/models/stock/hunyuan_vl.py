"""HunyuanOCR: mlx-vlm knows its tower, and its RoPE's sections, by the names that they were released with."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes, tower_named_as_model


def spelled(config: Config) -> Config:
    text = config.get("text_config") or {}
    if "mrope_section" in (rope := text.get("rope_scaling") or {}):
        config = config | {
            "text_config": text | {"rope_scaling": rope | {"xdrope_section": rope["mrope_section"]}}
        }
    return tower_named_as_model(config)


FIXES = Fixes(spell_for_vlm=spelled)
