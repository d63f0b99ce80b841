"""Transcribe a recording with a Whisper folder, in stock mlx-audio and by the card's own snippet."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.devices.mlx_checks import USUAL_PACKING, model_checks
from mlx_assay.devices.mlx_gpu import choose_device
from mlx_assay.errors import InputError
from mlx_assay.models.assembly import lazy_model
from mlx_assay.runtimes.layers import quick_on_cpu
from mlx_assay.runtimes.messages import run_snippet
from mlx_assay.runtimes.snippets import snippet
from mlx_assay.tasks.speech import read_audio
from mlx_assay.tasks.task import SPEECH
from mlx_assay.upstream.mlx.cpu_attention import quick_exponentials


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str
    words: list[dict[str, Any]]
    """Each `word`, with its `start` and `end` in seconds."""


def transcribe(folder: str, audio: Path, *, with_times: bool) -> Transcript:
    checkpoint = open_checkpoint(folder)
    if checkpoint.config.get("model_type") != "whisper":
        raise InputError("Only Whisper takes --audio. Give its folder, or leave that out.")
    SPEECH.require_extra()
    if not checkpoint.has_tokenizer:
        raise InputError(f"{folder} has no tokenizer, which mlx-audio needs. Convert its source again.")
    samples = read_audio(audio)
    # mlx-audio would leave a missing tensor random, and say nothing.
    lazy_model(checkpoint)
    checkpoint.download()
    choose_device(lambda: model_checks([None, USUAL_PACKING], "float16"))
    # transformers warns of a setting that every Whisper tokenizer has, and that changes nothing.
    logging.getLogger("transformers.tokenization_utils_tokenizers").setLevel(logging.ERROR)
    with quick_on_cpu(), quick_exponentials():
        opened = run_snippet(
            snippet(checkpoint, str(checkpoint.source.path(CONFIG).parent), with_example=False)
        )
        result = opened["transcribe"](samples, word_timestamps=with_times)
    words = [
        {"word": word["word"], "start": float(word["start"]), "end": float(word["end"])}
        for segment in result.segments
        for word in segment.get("words", ())
    ]
    return Transcript(result.text.strip(), result.language, words)
