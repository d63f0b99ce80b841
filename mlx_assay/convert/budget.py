"""`--bpw` and `--max-size`: choose each weight's width so that the model loses least within a size.

Sensitivities are measured once for a source and a text, and are kept in the user's cache.
"""

import math
import statistics
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, FiniteFloat

from mlx_assay import __version__
from mlx_assay.checkpoint.text import json_sha256
from mlx_assay.convert.job import Job, require_text_model
from mlx_assay.convert.plan import Plan, PlannedTensor, file_bytes
from mlx_assay.disk import cache_folder, write_whole
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.quantize.allocation import Choice, allocate
from mlx_assay.quantize.width import AFFINE_BITS, AFFINE_GROUPS, Width

FORMAT = 1
# One bit changes a loss fourfold, so a rough measurement chooses nearly the same widths.
_WINDOWS, _TASK_TOKENS = 12, 8192


class Sensitivities(BaseModel):
    format: Literal[2] = 2
    tokens: int
    tensors: dict[str, dict[str, dict[str, FiniteFloat]]]
    """The KL that a weight adds: by name, method and width."""


def sensitivities_for(job: Job) -> Sensitivities:
    path = _cache_path(job)
    # The first line is a hash of the second, so that a damaged file is measured again.
    with suppress(OSError, ValueError):
        digest, text = path.read_text(encoding="utf-8").split("\n")
        if digest == json_sha256([path.name, text]):
            return Sensitivities.model_validate_json(text)
    measured = _measure(job)
    text = measured.model_dump_json()
    try:
        write_whole(path, f"{json_sha256([path.name, text])}\n{text}")
    except OSError as error:
        notice(f"Note: the measurements cannot be kept in {path.parent}: {error.strerror}.")
    return measured


def _cache_path(job: Job) -> Path:
    text = job.calibration_content()
    facts = [__version__, job.checkpoint.fingerprint(), job.plan.config["dtype"], text]
    # A repair renames the weights, and --context decides whether there is one.
    facts.append(job.plan.config["model_type"])
    return cache_folder("sensitivity") / json_sha256(facts)


def _measure(job: Job) -> Sensitivities:
    from mlx_assay.convert.calibrated import (
        estimated_progress,
        fused_parts,
        source_model,
        targets,
        text_windows,
    )
    from mlx_assay.quantize.self_check import on_calibration_device
    from mlx_assay.quantize.sensitivity import measure

    # All that could be quantized is measured, so that the result serves a job with other rules too.
    every = [replace(target, width=Width(4)) for target in targets(job) if target.shape[-1] % 32 == 0]
    if job.family.task:
        return on_calibration_device(partial(_measure_task, job, every), every)
    windows = text_windows(job)
    count = min(_WINDOWS, len(windows))
    windows = [windows[index * len(windows) // count] for index in range(count)]
    tokens = sum(map(len, windows))

    def measure_on(device: Any) -> Sensitivities:
        reference = source_model(job, device)
        with (
            tempfile.TemporaryDirectory(prefix="mlx-assay-") as folder,
            estimated_progress(f"Measuring each weight's sensitivity on {tokens:,} tokens") as advance,
        ):
            tensors = measure(reference, windows, every, Path(folder), advance)
        for name, names in fused_parts(job).items():
            if parts := [tensors.pop(part) for part in names if part in tensors]:
                tensors[name] = {
                    method: {width: sum(part[method][width] for part in parts) for width in widths}
                    for method, widths in parts[0].items()
                }
        return Sensitivities(tokens=tokens, tensors=tensors)

    return on_calibration_device(measure_on, every)


def _measure_task(job: Job, every: list[Any], device: Any) -> Sensitivities:
    from mlx_assay.convert.calibrated import estimated_progress, source_model, stacks_of
    from mlx_assay.quantize.sensitivity import measure

    reference, tensors, tokens = source_model(job, device), dict[str, Any](), 0
    for stack in stacks_of(job, reference, every, _TASK_TOKENS):
        with (
            tempfile.TemporaryDirectory(prefix="mlx-assay-") as folder,
            estimated_progress(f"Measuring each weight's sensitivity on {stack.tokens:,} tokens") as advance,
        ):
            tensors |= measure(reference, stack.examples, stack.targets, Path(folder), advance, stack.ends_of)
        tokens += stack.tokens
    return Sensitivities(tokens=tokens, tensors=tensors)


def fit_budget(job: Job) -> Plan:
    """The job's plan with new widths. Floats stay floats, and a rule's width stands."""
    require_text_model(job)
    quantized = [tensor for tensor in job.plan.tensors if tensor.width]
    weights = [tensor for tensor in job.plan.tensors if tensor.name.endswith(".weight")]
    ruled = {tensor.name for rule in job.options.parsed_rules for tensor in rule.select(weights)}
    forms = [_forms(tensor, job) for tensor in quantized if tensor.name not in ruled]

    def plan_with(chosen: list[PlannedTensor]) -> Plan:
        by_name = {tensor.name: tensor for tensor in chosen}
        return replace(
            job.plan, tensors=tuple(by_name.get(tensor.name, tensor) for tensor in job.plan.tensors)
        )

    narrowest = [min(options, key=lambda tensor: tensor.nbytes) for options in forms]
    plan = plan_with(narrowest)
    if (spare := -_excess(plan, job)) < 0:
        raise _too_small(plan, job)
    measured = sensitivities_for(job)
    losses = _Losses(measured, "low" if job.options.effort == "low" else job.options.method, quantized)
    choices = [[Choice(tensor.nbytes, losses.of(tensor)) for tensor in options] for options in forms]
    floor = sum(tensor.nbytes for tensor in narrowest)
    # The files' headers grow a little with the widths.
    while True:
        picks = allocate(choices, floor + spare)
        plan = plan_with([options[pick] for options, pick in zip(forms, picks, strict=True)])
        if (excess := _excess(plan, job)) <= 0:
            break
        spare = max(
            0,
            sum(options[pick].nbytes for options, pick in zip(choices, picks, strict=True)) - floor - excess,
        )
    final = {tensor.name: tensor for tensor in plan.tensors}
    modules = {
        tensor.module: {
            "width": str(final[tensor.name].width or "float"),
            "bytes": final[tensor.name].nbytes,
            "kl": losses.of(final[tensor.name]),
            "kl_at_4_bits": losses.of(replace(tensor, width=Width(4, tensor.width.group_size))),
        }
        for tensor in quantized
        if tensor.width and tensor.width.mode == "affine"
    }
    sensitivity = {
        "format": FORMAT,
        "method": job.options.method,
        "tokens": measured.tokens,
        "modules": modules,
    }
    return replace(plan, sensitivity=sensitivity)


def _forms(tensor: PlannedTensor, job: Job) -> list[PlannedTensor]:
    assert tensor.width
    groups = [group for group in AFFINE_GROUPS if tensor.shape[-1] % group == 0]
    if job.options.group_size is not None:
        groups = [tensor.width.group_size]
    widths = [Width(bits, group) for bits in AFFINE_BITS for group in groups]
    return [replace(tensor, width=width) for width in (*widths, None)]


def _excess(plan: Plan, job: Job) -> int:
    """The bytes by which a plan is over the budget."""
    if job.options.bpw is not None:
        return plan.nbytes - math.floor(min(job.options.bpw, 64) * plan.parameters / 8)
    assert job.options.max_bytes is not None
    return file_bytes(plan) - job.options.max_bytes


def _too_small(smallest: Plan, job: Job) -> InputError:
    if job.options.bpw is not None:
        least = f"--bpw {math.ceil(smallest.bits_per_weight * 1000) / 1000:g}"
    else:
        size = file_bytes(smallest)
        unit, scale = ("GB", 10**9) if size >= 10**9 else ("MB", 10**6) if size >= 10**6 else ("kB", 10**3)
        least = f"--max-size {math.ceil(size * 100 / scale) / 100:g}{unit}"
    return InputError(f"This model does not fit that budget. The smallest that it fits is {least}.")


class _Losses:
    """The KL that a tensor is expected to add at a width."""

    def __init__(self, measured: Sensitivities, method: str, tensors: list[PlannedTensor]) -> None:
        self._measured = {name: by_method[method] for name, by_method in measured.tensors.items()}
        rates = [
            self._measured[each.name]["4/32"] / each.size for each in tensors if each.name in self._measured
        ]
        self._typical_rate = statistics.median(rates or [1.0])

    def of(self, tensor: PlannedTensor) -> float:
        if (width := tensor.width) is None:
            return 0.0
        if tensor.name in self._measured:
            return self._measured[tensor.name][str(width)]
        # Text does not reach it. The squared range of a group of normal weights grows as this logarithm.
        ranges = math.log(width.group_size / 4) / math.log(32 / 4)
        return self._typical_rate * tensor.size * ranges * (15 / (2**width.bits - 1)) ** 2
