"""Families that run on mlx-vlm's own definitions. It is slow to import, and so is imported late."""

import ast
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.errors import InputError
from mlx_assay.models.family import SMALL_ERROR, Deviation, Family, Role, role_by_name
from mlx_assay.upstream.source_text import assigned_literals, package_folder

_VISION_KEYS = ("vision_config", "visual", "vision_encoder", "mm_vision_tower", "vit_config")
_DIFFERENCES = {
    "llava_next": ["mlx-vlm lays out this model's image tokens differently from PyTorch"],
    "gemma3": [
        Deviation("embedding-scale", "mlx-vlm", "rounds the embedding's scale to bfloat16", 0, SMALL_ERROR)
    ],
    "qwen3_vl_moe": [
        Deviation("gelu-form", "mlx-vlm", "swaps GELU's exact and tanh forms in the tower", 0, SMALL_ERROR)
    ],
}
_INSTALL = "Run `pip install '.[vision]'` in mlx-assay's folder."


def vision_family(config: Config) -> Family | None:
    """mlx-vlm's definition of a model that sees. mlx-lm defines some of them too, but drops their towers."""
    model_type, sees = config["model_type"], any(config.get(key) for key in _VISION_KEYS)
    package = package_folder("mlx_vlm")
    if package is None:
        if sees:
            raise InputError(f"{model_type!r} is a vision model. {_INSTALL}")
        return None
    if not sees and model_type in _text_definitions():
        return None
    if _aliases(package).get(model_type.lower(), model_type.lower()) not in _definitions(package):
        return None
    return Family(
        (model_type,),
        _build,
        _translate_config,
        _role,
        runtime="mlx-vlm",
        stock_differences=lambda _: _DIFFERENCES.get(model_type, []),
        image_inputs=_inputs,
    )


@cache
def _aliases(package: Path) -> dict[str, str]:
    return assigned_literals(ast.parse((package / "utils.py").read_bytes()).body)["MODEL_REMAPPING"]


@cache
def _definitions(package: Path) -> frozenset[str]:
    """It also defines text models, which have no tower."""
    return frozenset(
        file.parent.name
        for file in package.glob("models/*/__init__.py")
        if file.with_name("vision.py").exists() or b"VisionConfig" in file.read_bytes()
    )


def _text_definitions() -> set[str]:
    package = package_folder("mlx_lm")
    return {file.stem for file in package.glob("models/*.py")} if package else set()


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
    if package_folder("mlx_vlm") is None:
        raise InputError(f"mlx-vlm is not installed. {_INSTALL}")
    from mlx_assay.models.vision.definition import unmodified_logits

    return unmodified_logits(folder, inputs)
