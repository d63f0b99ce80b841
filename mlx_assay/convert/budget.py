"""`--bpw` and `--max-size`: the widths that lose least in the bytes allowed."""

import math
import statistics
from dataclasses import replace

from mlx_assay.convert.job import Job
from mlx_assay.convert.measurements import FORMAT, Measurements, measurements_for, require_text_model
from mlx_assay.convert.plan import Plan, PlannedTensor
from mlx_assay.convert.shards import lay_out
from mlx_assay.errors import InputError
from mlx_assay.quantize.allocation import Choice, allocate
from mlx_assay.quantize.width import AFFINE_BITS, AFFINE_GROUPS, Width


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
    measured = measurements_for(job)
    losses = _Losses(measured, job.options.method, quantized)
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


def _file_bytes(plan: Plan) -> int:
    return sum(shard.nbytes for shard in lay_out(plan))


def _excess(plan: Plan, job: Job) -> int:
    """The bytes by which a plan is over the budget."""
    if job.options.bpw is not None:
        return plan.nbytes - math.floor(min(job.options.bpw, 64) * plan.parameters / 8)
    assert job.options.max_bytes is not None
    return _file_bytes(plan) - job.options.max_bytes


def _too_small(smallest: Plan, job: Job) -> InputError:
    if job.options.bpw is not None:
        least = f"--bpw {math.ceil(smallest.bits_per_weight * 1000) / 1000:g}"
    else:
        size = _file_bytes(smallest)
        unit, scale = ("GB", 10**9) if size >= 10**9 else ("MB", 10**6) if size >= 10**6 else ("kB", 10**3)
        least = f"--max-size {math.ceil(size * 100 / scale) / 100:g}{unit}"
    return InputError(f"This model does not fit that budget. The smallest that it fits is {least}.")


class _Losses:
    """The KL that a tensor is expected to add at a width."""

    def __init__(self, measured: Measurements, method: str, tensors: list[PlannedTensor]) -> None:
        self._measured = {name: by_method[method] for name, by_method in measured.tensors.items()}
        rates = [
            self._measured[each.name]["32"] / each.size for each in tensors if each.name in self._measured
        ]
        self._typical_rate = statistics.median(rates or [1.0])

    def of(self, tensor: PlannedTensor) -> float:
        if tensor.width is None:
            return 0.0
        group = tensor.width.group_size
        if tensor.name in self._measured:
            loss = self._measured[tensor.name][str(group)]
        else:
            # Text does not reach it. The squared range of a group of normal weights grows as this logarithm.
            loss = self._typical_rate * tensor.size * math.log(group / 4) / math.log(32 / 4)
        return loss / (2**tensor.width.bits - 1) ** 2
