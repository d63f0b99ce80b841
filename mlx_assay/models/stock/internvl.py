"""InternVL in transformers' layout: mlx-vlm has only one of its decoders."""

from mlx_assay.checkpoint import Config
from mlx_assay.errors import InputError
from mlx_assay.models.fixes import (
    Fixes,
)


def checked(config: Config) -> Config:
    if isinstance(text := config.get("text_config"), dict) and text.get("model_type") != "qwen3":
        raise InputError(
            f"mlx-vlm's internvl has a qwen3 decoder, and this one's is {str(text.get('model_type'))[:80]}. "
            "Convert the release whose model_type is internvl_chat."
        )
    return config


FIXES = Fixes(spell_for_vlm=checked)
