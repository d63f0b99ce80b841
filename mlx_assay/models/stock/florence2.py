"""Florence-2 gives logits only for its decoder's tokens, and mlx-vlm has only Microsoft's own layout."""

from mlx_assay.checkpoint import Config
from mlx_assay.errors import InputError
from mlx_assay.models.fixes import Fixes


def checked(config: Config) -> Config:
    if (config.get("vision_config") or {}).get("model_type") == "florence_vision":
        raise InputError(
            "mlx-vlm's florence2 takes Microsoft's layout, and this is transformers'. "
            "Convert Microsoft's release, with --no-verify."
        )
    return config


FIXES = Fixes(
    spell_for_vlm=checked,
    unverifiable="it is an encoder-decoder, and the checks need logits for a prompt's own tokens",
)
