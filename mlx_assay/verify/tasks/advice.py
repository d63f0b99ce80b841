"""Flags that would make a better folder of a task: more bits, which are tried, and calibration."""

from dataclasses import replace

from mlx_assay.convert.api import plan_job
from mlx_assay.convert.options import NO_ADAPTER, Options
from mlx_assay.convert.plan import file_bytes
from mlx_assay.log import progress
from mlx_assay.quantize.width import AFFINE_BITS
from mlx_assay.verify.diagnose.advice import recorded_options
from mlx_assay.verify.diagnose.causes import rounding_by
from mlx_assay.verify.report.schema import Advice
from mlx_assay.verify.tasks.context import TaskContext

# On the models of docs/tasks.md, calibration leaves less than this share of plain rounding's loss.
_LEFT_BY_CALIBRATION = 0.5


def better_flags(context: TaskContext, loss: float) -> list[Advice]:
    """The fewest bits at which plain rounding is good. Calibration comes first if it needs fewer."""
    recorded, good = recorded_options(context), min(context.task.grades["good"], context.max_kl)
    # Its flags would name a local file.
    if recorded.adapter not in (None, NO_ADAPTER):
        return []
    usual = sorted(each.width.bits for each in context.parameters.values() if each.width)
    widths = [bits for bits in AFFINE_BITS if bits >= usual[len(usual) // 2]]
    found = []
    with progress("Trying other widths", len(widths)) as advance:
        for bits in widths:
            options = replace(recorded.unquantized(), bits=bits)
            plain = _tried(context, options)
            if plain.kl <= good:
                found.append(plain)
                break
            if not found and (left := _LEFT_BY_CALIBRATION * plain.kl) <= good:
                flags = replace(options, effort="normal").as_flags()
                found.append(plain.model_copy(update={"flags": flags, "kl": left, "estimated": True}))
            advance(1)
    return [each for each in found if each.kl < loss and each.flags != recorded.as_flags()]


def _tried(context: TaskContext, options: Options) -> Advice:
    plan = plan_job(context.pair.files, None, options).plan
    loss = context.summary(context.trial(rounding_by(context, plan)))
    size = file_bytes(plan)
    return Advice(
        flags=options.as_flags(), kl=loss.kl if loss else float("inf"), bytes=size, measure=context.task.loss
    )
