"""Find the Family of a config."""

import importlib
import pkgutil
from functools import cache

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.formats.sentence import TASK, with_task
from mlx_assay.errors import InputError
from mlx_assay.models import families
from mlx_assay.models.family import Family, UnknownFamily
from mlx_assay.models.retrieval.family import retrieval_family
from mlx_assay.models.speech.family import WHISPER
from mlx_assay.models.text.stock import text_family
from mlx_assay.models.vision.stock import vision_family


@cache
def own_families() -> dict[str, Family]:
    found = [
        importlib.import_module(f"{families.__name__}.{module.name}").FAMILY
        for module in pkgutil.iter_modules(families.__path__)
    ]
    return {model_type: family for family in (*found, WHISPER) for model_type in family.model_types}


def family_for(config: Config) -> Family:
    """Our own family for a config if we have one, else mlx-vlm's definition, else mlx-lm's."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise UnknownFamily(model_type)
    return (
        own_families().get(model_type)
        or retrieval_family(config)
        or vision_family(config)
        or text_family(config)
    )


def refuse_other_task(checkpoint: Checkpoint, lack: str) -> None:
    """For a command that only serves models that write text. `lack` is what the others do not do."""
    config = with_task(checkpoint).config
    if config.get(TASK) or config.get("model_type") == "whisper":
        raise InputError(f"This model is for {family_for(config).task}, and {lack}. Give a language model.")
