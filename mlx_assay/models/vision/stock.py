"""The Family of a model that mlx-vlm defines. mlx-vlm is slow to import, so the hooks import it late."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.errors import InputError
from mlx_assay.models.family import Deviation, Family, Role, role_by_name
from mlx_assay.models.fixes import fixes_for
from mlx_assay.models.vision.settings import completed_settings
from mlx_assay.upstream.mlx_lm.definitions import model_types, module_names
from mlx_assay.upstream.mlx_vlm.definitions import has_decoder_definition, has_vision_definition, is_installed
from mlx_assay.upstream.transformers.source import is_causal_model

_VISION_KEYS = ("vision_config", "visual", "vision_encoder", "mm_vision_tower", "vit_config")
_INSTALL = "Run `pip install '.[vision]'` in mlx-assay's folder."


def sees(config: Config) -> bool:
    return any(config.get(key) for key in _VISION_KEYS)


def vision_family(config: Config) -> Family | None:
    """mlx-vlm's definition of a model that sees, or of a text model that mlx-lm lacks.

    mlx-lm defines some vision models too, but drops their towers.
    """
    model_type = config["model_type"]
    if sees(config) and not is_installed():
        raise InputError(f"{model_type!r} is a vision model. {_INSTALL}")
    if not sees(config) and model_type in module_names():
        return None
    is_text = not sees(config) and _is_decoder_of_its_own(model_type)
    if not is_text and not has_vision_definition(model_type):
        return None
    return Family(
        (model_type,),
        _build,
        _translate_config,
        _role,
        runtime="mlx-vlm",
        stock_differences=_deviations,
        image_inputs=None if is_text else _inputs,
        json_files=lambda checkpoint, config: {CONFIG: config} | completed_settings(checkpoint),
    )


def _is_decoder_of_its_own(model_type: str) -> bool:
    return (
        model_type not in model_types() and has_decoder_definition(model_type) and is_causal_model(model_type)
    )


def _deviations(config: Config) -> list[Deviation]:
    return [
        found for found in fixes_for(config["model_type"]).deviations(config) if found.runtime == "mlx-vlm"
    ]


def _role(path: str) -> Role:
    if re.search(r"projector|aligner|resampler|embed_(vision|audio)|^mlp1\.", path):
        return "projector"
    role = role_by_name(path)
    return "tower" if role != "projector" and re.search(r"vision|sam_model|audio_model", path) else role


def _build(config: Config) -> nn.Module:
    from mlx_assay.models.vision.definition import build_model

    return build_model(config)


def _translate_config(checkpoint: Checkpoint) -> Config:
    from mlx_assay.models.vision.config import translate_config

    return translate_config(checkpoint)


def _inputs(checkpoint: Checkpoint, text: str, images: Sequence[Any]) -> dict[str, np.ndarray]:
    from mlx_assay.models.vision.processor import processed_inputs

    return processed_inputs(checkpoint, text, images)


def stock_logits(folder: Path, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """Float32 logits, `[batch, tokens, vocabulary]`, from a folder as mlx-vlm opens and runs it."""
    if not is_installed():
        raise InputError(f"mlx-vlm is not installed. {_INSTALL}")
    from mlx_assay.models.vision.definition import unmodified_logits

    return unmodified_logits(folder, inputs)
