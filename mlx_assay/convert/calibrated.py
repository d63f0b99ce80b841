"""`--method calibrated`: give a job's weights and text to the calibration, and take back its codes."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from filelock import FileLock

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.checkpoint.config import text_section
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.convert.job import Job, require_text_model
from mlx_assay.disk import user_path, written_whole
from mlx_assay.errors import InputError
from mlx_assay.log import notice, progress
from mlx_assay.models.mapping import Span, in_basis, read_spans
from mlx_assay.models.repairs import moves_in
from mlx_assay.quantize.basis.choose import choose_basis
from mlx_assay.quantize.basis.learn import Floats
from mlx_assay.quantize.basis.links import Links, find_links
from mlx_assay.quantize.calibrate import quantize_model
from mlx_assay.quantize.calibration.duration import expected_seconds, in_words
from mlx_assay.quantize.calibration.effort import EFFORTS, Effort
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.calibration.text import WINDOW, read_passages, token_windows
from mlx_assay.quantize.calibration.workspace import kept_tensors
from mlx_assay.quantize.self_check import on_calibration_device
from mlx_assay.quantize.tasks.stacks import Stack, task_stacks
from mlx_assay.reference.definition import as_pytorch_types_it
from mlx_assay.reference.from_mlx import torch_tensors
from mlx_assay.reference.model import Reference, open_reference
from mlx_assay.runtimes.layers import block_lists
from mlx_assay.transforms.basis import BASIS, Basis, Change, encode_basis, read_basis
from mlx_assay.transforms.moves import Join
from mlx_assay.upstream.transformers.loading import saved_shapes

_FIRST_ESTIMATE_SECONDS = 20.0
_STACK, _OUTPUT_FLOOR = "stack-", 0.3
_BESIDE_DECODER = ("tower", "projector")


def calibrate(job: Job, work: Path) -> tuple[dict[str, LazyTensor], list[Change]]:
    """The weights, with codes, scales and biases for those that text reaches, and the basis that they are in.

    They are read from `work`.
    """
    folder = work / "calibration"
    folder.mkdir(exist_ok=True)
    # Of several ranks, the first to come does the work.
    with FileLock(folder / "lock"):
        if not (folder / "done").exists():
            windows = [] if job.family.task else text_windows(job)
            on_calibration_device(partial(_calibrate_on, job, windows, folder), targets(job))
            (folder / "done").touch()
    tensors = kept_tensors(folder)
    for stack in folder.glob(f"{_STACK}*"):
        tensors |= kept_tensors(stack)
    for name, parts in fused_parts(job).items():
        for kind in ("weight", "scales", "biases"):
            stored = [tensors.pop(part.removesuffix("weight") + kind, None) for part in parts]
            if all(stored):
                tensors[name.removesuffix("weight") + kind] = _stacked([each for each in stored if each])
    affine = [tensor for tensor in job.plan.tensors if tensor.width and tensor.width.mode == "affine"]
    if rest := [tensor.module for tensor in affine if tensor.name not in tensors]:
        more = f" and {len(rest) - 1} more" if len(rest) > 1 else ""
        notice(f"Note: calibration does not reach {rest[0]}{more}, so plain rounding is used there.")
    basis = read_basis(folder / BASIS) if (folder / BASIS).exists() else []
    return {**in_basis(job.weights, basis), **tensors}, basis


def _calibrate_on(job: Job, windows: list[list[int]], folder: Path, device: torch.device) -> None:
    reference, effort = source_model(job, device), EFFORTS[job.options.effort or "normal"]
    if job.family.task:
        _calibrate_task(job, reference, effort, folder)
        return
    windows, weights = effort.sample(windows), targets(job)
    tokens, routed = sum(map(len, windows)), text_section(job.checkpoint.config).get("num_experts_per_tok")
    seconds = expected_seconds(weights, tokens, routed if isinstance(routed, int) else None, effort, device)
    notice(f"Calibration will take {in_words(seconds)} on this machine.")
    if effort.basis_windows:
        opened = partial(_opened_in, job, saved_shapes(reference.model), device)
        if not (folder / BASIS).exists():
            with estimated_progress("Choosing a basis") as advance:
                some = effort._replace(windows=effort.basis_windows).sample(windows)
                basis = choose_basis(opened, _links(job), partial(_floats, job), some, folder, advance)
            with written_whole(folder / BASIS) as unfinished:
                unfinished.write_bytes(encode_basis(basis))
        reference, weights = opened(read_basis(folder / BASIS))
    with estimated_progress(f"Calibrating on {tokens:,} tokens ({device.type})") as advance:
        quantize_model(reference, windows, weights, folder, advance, effort)


def _calibrate_task(job: Job, reference: Reference, effort: Effort, folder: Path) -> None:
    # A score or a pooled vector rests on few tokens, which leave most rows of the last blocks unused.
    effort = effort._replace(output_floor=_OUTPUT_FLOOR)
    most = effort.windows and effort.length and effort.windows * effort.length
    for stack in stacks_of(job, reference, targets(job), most):
        (work := folder / f"{_STACK}{stack.name}").mkdir(exist_ok=True)
        title = f"Calibrating the {stack.name} on {stack.tokens:,} tokens ({reference.device.type})"
        with estimated_progress(title) as advance:
            quantize_model(reference, stack.examples, stack.targets, work, advance, effort, stack.ends_of)


def stacks_of(
    job: Job, reference: Reference, weights: list[Target], most_tokens: int | None
) -> Iterator[Stack]:
    given = user_path(job.options.calibration) if job.options.calibration else None
    return task_stacks(str(job.family.task), job.checkpoint, reference, weights, given, most_tokens)


def _links(job: Job) -> Links:
    model, config = job.family.build(job.plan.config), text_section(job.plan.config)
    stacks = [blocks for path, blocks in block_lists(model) if job.family.role(path) not in _BESIDE_DECODER]
    blocks = max(stacks, key=len, default=[])
    inside = tuple(f"{block}." for block in blocks)
    outside = [tensor for tensor in job.plan.tensors if not tensor.name.startswith(inside)]
    # A projector writes to the stream and a draft head reads it, and no text would show if those broke.
    if job.plan.draft or any(tensor.role in _BESIDE_DECODER for tensor in outside):
        outside = []
    head = next((tensor.name for tensor in outside if tensor.role == "head" and len(tensor.shape) == 2), None)
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    shared = config.get("num_key_value_heads") or heads
    counts = (heads, shared) if isinstance(heads, int) and isinstance(shared, int) else (1, 1)
    return find_links(model, blocks, {tensor.name: tensor.shape for tensor in outside}, head, counts)


def _floats(job: Job, basis: Basis) -> Floats:
    return Floats(in_basis(job.weights, basis), {tensor.name: tensor.dtype for tensor in job.plan.tensors})


def _opened_in(
    job: Job, shapes: dict[str, tuple[int, ...]], device: torch.device, basis: Basis
) -> tuple[Reference, list[Target]]:
    """`shapes` are those of PyTorch's checkpoint, into which the changed weights are mapped back."""
    if basis:
        weights, source = in_basis(job.weights, basis), job.checkpoint
        tensors: dict[str, LazyTensor] = dict(weights)
        if not source.is_mlx:
            as_folder = replace(source, config=job.plan.config, tensors=tensors, is_mlx=True)
            tensors = torch_tensors(as_pytorch_types_it(as_folder), shapes)
        job = replace(job, checkpoint=replace(source, tensors=tensors), weights=weights)
    return source_model(job, device), targets(job)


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
        and tensor.role not in _BESIDE_DECODER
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
