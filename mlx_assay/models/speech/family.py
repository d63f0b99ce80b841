"""Whisper's Family: one folder that mlx-audio and mlx-whisper both open."""

from dataclasses import replace
from typing import Any

import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config, LazyTensor
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.tokenizer import GENERATION_CONFIG
from mlx_assay.errors import InputError
from mlx_assay.models.family import Family, Role, role_by_name
from mlx_assay.models.speech.whisper import HEADS, SIZES, Whisper, sizes_of

WEIGHTS = "weights.safetensors"
# Before transformers had a generation config, these stood in config.json.
_MOVED_KEYS = ("suppress_tokens", "begin_suppress_tokens", "decoder_start_token_id", "eos_token_id")


def generation_settings(checkpoint: Checkpoint) -> Config:
    older = {key: checkpoint.config[key] for key in _MOVED_KEYS if checkpoint.config.get(key) is not None}
    return older | checkpoint.json(GENERATION_CONFIG)


def alignment_heads(checkpoint: Checkpoint) -> list[list[int]]:
    """Layers and heads. A distilled model may still list its teacher's, which are of no use to it."""
    listed, sizes = checkpoint.json(GENERATION_CONFIG).get(HEADS) or [], sizes_of(checkpoint.config)

    def exists(entry: object) -> bool:
        match entry:
            case [int(layer), int(head)]:
                return 0 <= layer < sizes["n_text_layer"] and 0 <= head < sizes["n_text_head"]
        return False

    return listed if isinstance(listed, list) and all(map(exists, listed)) else []


def with_alignment_heads(checkpoint: Checkpoint) -> Checkpoint:
    """A source as Whisper's family maps it. Its tied head gets the name that the others have."""
    if checkpoint.config.get("activation_function", "gelu") != "gelu":
        raise InputError("mlx-audio runs Whisper only with activation_function gelu, and this has another.")
    checkpoint = checkpoint.renamed(lambda name: "lm_head.weight" if name == "proj_out.weight" else name)
    if not (heads := alignment_heads(checkpoint)):
        return checkpoint.noting(
            "The source has no alignment heads that fit it, so word times will be rough."
        )
    tensors = checkpoint.tensors | {HEADS: LazyTensor.of(np.array(heads, np.int32))}
    return replace(
        checkpoint, tensors=tensors, shard_of={HEADS: min(checkpoint.shard_of.values())} | checkpoint.shard_of
    )


def _translate_config(checkpoint: Checkpoint) -> Config:
    """Both runtimes compute in float16, so a quantized folder stores its floats as that."""
    return {"model_type": "whisper", **sizes_of(checkpoint.config), "dtype": "float16"}


def _json_files(checkpoint: Checkpoint, config: Config) -> dict[str, Config]:
    """mlx-whisper refuses any further key. Both runtimes tell a float module by its tensors."""
    stored = {key: config[key] for key in ("model_type", *SIZES)}
    if widths := config.get("quantization"):
        stored["quantization"] = {key: value for key, value in widths.items() if value is not False}
    settings = generation_settings(checkpoint)
    if not alignment_heads(checkpoint):
        settings.pop(HEADS, None)
    is_whole = settings == checkpoint.json(GENERATION_CONFIG)
    return {CONFIG: stored} | ({} if is_whole else {GENERATION_CONFIG: settings})


def _role(path: str) -> Role:
    """The encoder is half of the model, so it is quantized. Only its list of blocks counts as a tower."""
    return "tower" if path in ("encoder.blocks", "model.encoder.layers") else role_by_name(path)


def _reference(checkpoint: Checkpoint) -> Any:
    from mlx_assay.models.speech.pytorch import reference_model

    return reference_model(checkpoint, generation_settings(checkpoint), alignment_heads(checkpoint))


WHISPER = Family(
    ("whisper",),
    Whisper,
    _translate_config,
    _role,
    _reference,
    None,
    task="speech",
    json_files=_json_files,
    weights_file=WEIGHTS,
)
