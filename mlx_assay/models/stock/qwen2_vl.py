"""Qwen2-VL: mlx-vlm reads the text settings from the top level only, where transformers 4 had them."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import (
    Fixes,
    tower_named_as_model,
)


def flattened(config: Config) -> Config:
    if not isinstance(text := config.get("text_config"), dict):
        return config
    flat = config | text | {"model_type": config["model_type"]}
    return {key: value for key, value in flat.items() if key not in ("text_config", "rope_parameters")}


FIXES = Fixes(spell_for_vlm=lambda config: flattened(tower_named_as_model(config)), without_images="qwen2")
