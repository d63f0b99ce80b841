"""InternVL in transformers' layout: mlx-vlm has only one of its decoders, and one form of GELU."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.errors import InputError
from mlx_assay.models.family import SMALL_ERROR, Deviation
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


def deviations(config: Config) -> Iterator[Deviation]:
    if "text_config" in config:
        words = "runs GELU's tanh form in the tower and the projector"
        yield Deviation("gelu-form", "mlx-vlm", words, tolerance=SMALL_ERROR)


FIXES = Fixes(spell_for_vlm=checked, deviations=deviations)
