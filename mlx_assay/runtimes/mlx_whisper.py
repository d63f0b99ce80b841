"""What the loader of mlx-whisper 0.4.3 would make of a folder. `verify` never runs it."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.models.speech.family import WEIGHTS
from mlx_assay.models.speech.whisper import SIZES


def obstacles(folder: Checkpoint) -> Iterator[str]:
    """Each reason why it would refuse the folder, without the subject."""
    config = folder.json(CONFIG)
    if WEIGHTS not in folder.source.files:
        yield f"reads only {WEIGHTS}"
    if config.keys() - {"model_type", "quantization"} != SIZES.keys():
        yield f"takes only OpenAI's keys in {CONFIG}"
    if isinstance(widths := config.get("quantization"), dict) and widths.keys() - {
        "bits",
        "group_size",
        "mode",
    }:
        yield "takes one width for all the quantized weights"
