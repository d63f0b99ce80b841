"""Each weight's sensitivity, measured once for a source and a text, and kept in the user's cache."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, FiniteFloat

from mlx_assay import __version__
from mlx_assay.checkpoint.text import json_sha256, read_text
from mlx_assay.convert.job import Job
from mlx_assay.disk import cache_folder, user_path, write_whole
from mlx_assay.errors import InputError
from mlx_assay.progress import notice
from mlx_assay.quantize.width import Width

FORMAT = 1
# One bit changes a loss fourfold, so a rough measurement chooses nearly the same widths.
_WINDOWS = 12


class Measurements(BaseModel):
    format: Literal[1] = 1
    tokens: int
    tensors: dict[str, dict[str, dict[str, FiniteFloat]]]
    """By name, method and group size: the KL that a weight adds, times the square of its top code."""


def require_text_model(job: Job) -> None:
    if job.family.runtime is None:
        raise InputError("Calibration and budgets need a model that predicts text. Use --bits alone.")


def measurements_for(job: Job) -> Measurements:
    path = _cache_path(job)
    # The first line is a hash of the second, so that a damaged file is measured again.
    with suppress(OSError, ValueError):
        digest, text = path.read_text(encoding="utf-8").split("\n")
        if digest == json_sha256([path.name, text]):
            return Measurements.model_validate_json(text)
    measured = _measure(job)
    text = measured.model_dump_json()
    try:
        write_whole(path, f"{json_sha256([path.name, text])}\n{text}")
    except OSError as error:
        notice(f"Note: the measurements cannot be kept in {path.parent}: {error.strerror}.")
    return measured


def _cache_path(job: Job) -> Path:
    text = job.options.calibration and read_text(user_path(job.options.calibration))
    facts = [__version__, job.checkpoint.fingerprint(), job.plan.config["dtype"], text]
    return cache_folder("sensitivity") / json_sha256(facts)


def _measure(job: Job) -> Measurements:
    from mlx_assay.convert.calibrated import estimated_progress, source_model, targets, text_windows
    from mlx_assay.quantize.calibration.sensitivity import measure

    windows = text_windows(job)
    count = min(_WINDOWS, len(windows))
    windows = [windows[index * len(windows) // count] for index in range(count)]
    tokens = sum(map(len, windows))
    # All that could be quantized is measured, so that the result serves a job with other rules too.
    every = [replace(target, width=Width(4)) for target in targets(job) if target.shape[-1] % 32 == 0]
    reference = source_model(job)
    with (
        tempfile.TemporaryDirectory(prefix="mlx-assay-") as folder,
        estimated_progress(f"Measuring each weight's sensitivity on {tokens:,} tokens") as advance,
    ):
        return Measurements(tokens=tokens, tensors=measure(reference, windows, every, Path(folder), advance))
