"""`--method calibrated`: give a job's weights and text to the calibration, and take back its codes."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from filelock import FileLock

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.checkpoint.config import text_section
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.convert.job import Job, require_text_model
from mlx_assay.errors import InputError
from mlx_assay.log import notice, progress
from mlx_assay.models.mapping import Span, read_spans
from mlx_assay.models.repairs import moves_in
from mlx_assay.quantize.calibrate import quantize_model
from mlx_assay.quantize.calibration.duration import expected_seconds, in_words
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.calibration.text import WINDOW, read_passages, token_windows
from mlx_assay.quantize.calibration.workspace import kept_tensors
from mlx_assay.quantize.effort import EFFORTS
from mlx_assay.quantize.self_check import on_calibration_device
from mlx_assay.reference.model import Reference, open_reference
from mlx_assay.transforms.moves import Join

_FIRST_ESTIMATE_SECONDS = 20.0


def calibrate(job: Job, work: Path) -> dict[str, LazyTensor]:
    """The codes, scales and biases of each weight that text reaches. They are read from `work`."""
    folder = work / "calibration"
    folder.mkdir(exist_ok=True)
    # Of several ranks, the first to come does the work.
    with FileLock(folder / "lock"):
        if not (folder / "done").exists():
            on_calibration_device(partial(_calibrate_on, job, text_windows(job), folder), targets(job))
            (folder / "done").touch()
    tensors = kept_tensors(folder)
    for name, parts in fused_parts(job).items():
        for kind in ("weight", "scales", "biases"):
            stored = [tensors.pop(part.removesuffix("weight") + kind, None) for part in parts]
            if all(stored):
                tensors[name.removesuffix("weight") + kind] = _stacked([each for each in stored if each])
    affine = [tensor for tensor in job.plan.tensors if tensor.width and tensor.width.mode == "affine"]
    if rest := [tensor.module for tensor in affine if tensor.name not in tensors]:
        more = f" and {len(rest) - 1} more" if len(rest) > 1 else ""
        notice(f"Note: calibration does not reach {rest[0]}{more}, so plain rounding is used there.")
    return tensors


def _calibrate_on(job: Job, windows: list[list[int]], folder: Path, device: torch.device) -> None:
    reference, effort = source_model(job, device), EFFORTS[job.options.effort or "normal"]
    windows = effort.sample(windows)
    tokens, routed = sum(map(len, windows)), text_section(job.checkpoint.config).get("num_experts_per_tok")
    seconds = expected_seconds(
        targets(job), tokens, routed if isinstance(routed, int) else None, effort, device
    )
    notice(f"Calibration will take {in_words(seconds)} on this machine.")
    with estimated_progress(f"Calibrating on {tokens:,} tokens ({device.type})") as advance:
        quantize_model(reference, windows, targets(job), folder, advance, effort)


def text_windows(job: Job) -> list[list[int]]:
    require_text_model(job)
    passages = read_passages(job.options.calibration)
    tokenizer = load_tokenizer(job.checkpoint.folder(), trust_remote_code=job.options.trust_remote_code)
    config = text_section(job.checkpoint.config)
    positions = config.get("max_position_embeddings") or config.get("n_positions") or WINDOW
    windows = token_windows(passages, tokenizer, positions)
    if max(map(max, windows)) >= config.get("vocab_size", math.inf):
        raise InputError(
            "The tokenizer gives ids past the model's vocabulary. Copy in the model's own tokenizer."
        )
    return windows


def source_model(job: Job, device: torch.device) -> Reference:
    return open_reference(job.checkpoint, trust_remote_code=job.options.trust_remote_code, device=device)


def targets(job: Job) -> list[Target]:
    """The matrices on the text's side of the model, floats too, since their errors in routing count."""
    fused = fused_parts(job)
    return [
        Target(
            name,
            weight,
            tensor.width if tensor.width and tensor.width.mode == "affine" else None,
            getattr(torch, tensor.dtype.name),
            tensor.role == "router",
        )
        for tensor in job.plan.tensors
        if len(tensor.shape) in (2, 3)
        and tensor.size
        and job.weights[tensor.name].is_float
        and tensor.role not in ("tower", "projector")
        for name, weight in fused.get(tensor.name, {tensor.name: job.weights[tensor.name]}).items()
    ]


def fused_parts(job: Job) -> dict[str, dict[str, LazyTensor]]:
    """The parts of each weight that a repair fused. PyTorch multiplies by them apart, so each is a target."""
    fused = {}
    for join in (move for move in moves_in(job.plan.config) if isinstance(move, Join)):
        bounds = list(pairwise((0, *accumulate(join.rows))))
        for name in (name for name in job.weights if name.endswith(f".{join.whole}.weight")):
            fused[name] = {
                f"{name.removesuffix('weight')}{part}.weight": _rows(job.weights[name], *rows)
                for part, rows in zip(join.parts, bounds, strict=True)
            }
    return fused


def _rows(whole: LazyTensor, first: int, last: int) -> LazyTensor:
    shape = (last - first, whole.shape[1])
    return LazyTensor.by_rows(shape, whole.dtype, lambda a, b: whole.read_rows(first + a, first + b))


def _stacked(parts: list[LazyTensor]) -> LazyTensor:
    named = {str(index): part for index, part in enumerate(parts)}
    read = partial(read_spans, named, tuple(Span(name, 0, part.size) for name, part in named.items()))
    return LazyTensor((sum(part.shape[0] for part in parts), parts[0].shape[1]), parts[0].dtype, read)


@contextmanager
def estimated_progress(title: str) -> Iterator[Callable[[float], None]]:
    """A bar from 0 to 1. The time left is also put in words, ever more rarely, since a log shows no bar."""
    start, done, due = time.monotonic(), 0.0, _FIRST_ESTIMATE_SECONDS
    with progress(title, 1) as advance_bar:

        def advance(share: float) -> None:
            nonlocal done, due
            advance_bar(share)
            done += share
            if (elapsed := time.monotonic() - start) >= due and done < 1:
                notice(f"{done:.0%} done, about {max(1, round(elapsed * (1 - done) / done / 60))} min left")
                due = 2 * elapsed

        yield advance
