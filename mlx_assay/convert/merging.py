"""Measure how much of a merged adapter's update survives rounding, and widen the tensors that lose it.

A stored weight already lies on its quantization grid. A change of less than half a grid step is therefore
rounded away. The KL of such a folder can still look fine, so the update is measured directly.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint import Config, LazyTensor
from mlx_assay.checkpoint.arrays import to_mlx, to_numpy
from mlx_assay.checkpoint.source import Source
from mlx_assay.convert.job import Job
from mlx_assay.convert.options import Options
from mlx_assay.convert.plan import Plan, PlannedTensor
from mlx_assay.convert.planner import make_plan
from mlx_assay.convert.sources import float_source, map_checkpoint
from mlx_assay.convert.write.encode import Piece, encode
from mlx_assay.errors import CheckFailed
from mlx_assay.quantize.width import AFFINE_BITS
from mlx_assay.units import format_bytes

LEAST_KEPT = 0.9
_MOST_DOUBT = 0.25
# The most rounding noise that a widened tensor may have, as a multiple of its update.
_MOST_NOISE = 2
# An update may reach only some experts, or a part of a fused projection, so runs are tried all over a tensor.
_RUNS, _RUNS_TRIED, _RUN_WEIGHTS = 4, 128, 1 << 14
_FLOAT32 = np.dtype("float32")


class Kept(NamedTuple):
    """Sums over weights. `update` is the adapter's change to a weight, and `error` is its rounding error."""

    update_squared: float
    update_times_error: float
    error_squared: float
    variance: float
    """The sampling variance of `update_times_error`."""

    @staticmethod
    def total(parts: Iterable["Kept"]) -> "Kept":
        return Kept(*map(math.fsum, zip(*parts, strict=True)))

    @property
    def share(self) -> float:
        """The written change, projected on the update."""
        return 1 + self.update_times_error / self.update_squared

    @property
    def doubt(self) -> float:
        """The standard error of `share`."""
        return math.sqrt(self.variance) / self.update_squared

    @property
    def is_surely_enough(self) -> bool:
        return abs(self.share - 1) + 3 * self.doubt <= 1 - LEAST_KEPT

    @property
    def is_drowned(self) -> bool:
        """Noise decides the share, and may put it far above 1."""
        return self.doubt > _MOST_DOUBT or self.share > 1 + 2 * _MOST_DOUBT


class UpdateLost(CheckFailed):
    def __init__(self, kept: Kept) -> None:
        self.share = kept.share
        loss = f"keeps only {max(0, math.floor(100 * kept.share))}% of"
        super().__init__(
            f"Rounding to the width that you named {'drowns' if kept.is_drowned else loss} the "
            f"adapter's update, so nothing was written. A merge must keep {LEAST_KEPT:.0%}. "
            "Leave out the width and --dtype, or use `generate --adapter` on the model."
        )


class _Sample(NamedTuple):
    wanted: np.ndarray
    update: np.ndarray
    weight: float
    """How many of the tensor's elements each sampled one stands for."""


class SampledUpdate:
    """Some rows of each changed tensor, which are rounded as the writer will round them."""

    def __init__(
        self, plan: Plan, before: Mapping[str, LazyTensor], wanted: Mapping[str, LazyTensor]
    ) -> None:
        """`before` is the whole model, and `wanted` its changed tensors. Both are in float32."""
        self._samples: dict[str, _Sample] = {}
        embeddings = [tensor for tensor in plan.tensors if tensor.role == "embedding"]
        for tensor in plan.tensors:
            if tensor.name not in wanted or not tensor.shape or not tensor.size:
                continue
            # Only a head that the adapter unties is new.
            origin = tensor if tensor.name in before else max(embeddings, key=lambda each: each.size)
            if sample := _sample(tensor, before[origin.name], wanted[tensor.name]):
                self._samples[tensor.name] = sample

    def __bool__(self) -> bool:
        return bool(self._samples)

    def kept(self, plan: Plan) -> Kept:
        return Kept.total(self._kept(tensor) for tensor in plan.tensors if tensor.name in self._samples)

    def checked_share(self, plan: Plan) -> float:
        kept = self.kept(plan)
        if kept.share < LEAST_KEPT or kept.is_drowned:
            raise UpdateLost(kept)
        return kept.share

    def widened(self, plan: Plan, options: Options) -> dict[str, PlannedTensor]:
        """The tensors that lose their update, each in the narrowest form that keeps it. May be empty."""
        if options.has_budget or self.kept(plan).is_surely_enough:
            return {}
        weights = [tensor for tensor in plan.tensors if tensor.name.endswith(".weight")]
        ruled = {tensor.name for rule in options.parsed_rules for tensor in rule.select(weights)}
        chosen = {}
        for tensor in plan.tensors:
            is_named = tensor.width and (options.width or tensor.name in ruled)
            if tensor.name not in self._samples or is_named or self._kept(tensor).is_surely_enough:
                continue
            for form in _wider_forms(tensor, keeps_dtype=options.dtype is not None):
                chosen[tensor.name], kept = form, self._kept(form)
                # Another grid can keep the projection, and bury it under its own noise.
                if kept.is_surely_enough and kept.error_squared <= _MOST_NOISE**2 * kept.update_squared:
                    break
        return chosen

    def _kept(self, tensor: PlannedTensor) -> Kept:
        wanted, update, weight = self._samples[tensor.name]
        error = _as_stored(tensor, wanted).astype(np.float64) - wanted
        change = update.astype(np.float64)
        sums = (
            np.sum(terms) for terms in (change**2, change * error, error**2, weight * (change * error) ** 2)
        )
        return Kept(*(weight * float(each) for each in sums))


def cost_note(narrow: Plan, wide: Plan) -> str:
    widened = [new for old, new in zip(narrow.tensors, wide.tensors, strict=True) if new != old]
    forms = ", ".join(sorted({str(tensor.width or tensor.dtype) for tensor in widened}))
    promotes = any(new.dtype != old.dtype for old, new in zip(narrow.tensors, wide.tensors, strict=True))
    return (
        f"To keep the adapter's update, {len(widened)} tensors are written wider ({forms}). "
        f"That costs {format_bytes(wide.nbytes - narrow.nbytes)}, for {format_bytes(wide.nbytes)} in all."
        + (" MLX computes in float32 from the first float32 tensor on." if promotes else "")
    )


def _sample(tensor: PlannedTensor, before: LazyTensor, wanted: LazyTensor) -> _Sample | None:
    # The rows of added tokens have no earlier value.
    length = tensor.shape[-1]
    rows, step = min(before.size, wanted.size) // length, max(1, _RUN_WEIGHTS // length)
    starts = range(0, rows, max(step, math.ceil(rows / _RUNS_TRIED)))
    runs, rows_read = [], 0
    for start in np.random.default_rng(0).permutation(starts).tolist():
        stop = min(start + step, rows)
        new = wanted.read_rows(start, stop)
        rows_read += stop - start
        if (update := new - before.read_rows(start, stop)).any():
            runs.append((new, update))
        if len(runs) == _RUNS:
            break
    if not runs:
        return None
    new, update = map(np.concatenate, zip(*runs, strict=True))
    return _Sample(new, update, rows / rows_read)


def _as_stored(tensor: PlannedTensor, rows: np.ndarray) -> np.ndarray:
    """`[rows, inputs]` as they come back from a folder that holds them in this form."""
    parts = encode(Piece(replace(tensor, shape=rows.shape), 0, len(rows)), {tensor.name: LazyTensor.of(rows)})
    if not (width := tensor.width):
        return parts[0].reshape(rows.shape)
    codes, *others = (to_mlx(part if part.dtype.kind == "u" else part.astype(_FLOAT32)) for part in parts)
    settings = {"group_size": width.group_size, "bits": width.bits, "mode": width.mode}
    return to_numpy(mx.dequantize(codes, *others, **settings, dtype=mx.float32))


def _wider_forms(tensor: PlannedTensor, *, keeps_dtype: bool) -> Iterator[PlannedTensor]:
    """The wider ways to store a tensor, narrowest first."""
    if width := tensor.width:
        if width.mode == "affine":
            yield from (replace(tensor, width=replace(width, bits=n)) for n in AFFINE_BITS if n > width.bits)
        yield replace(tensor, width=None)
    if not keeps_dtype and tensor.dtype != _FLOAT32:
        yield replace(tensor, width=None, dtype=_FLOAT32)


def keeping_update(job: Job, files: Source, config: Config, changed: frozenset[str]) -> Job:
    """Widen the tensors that would lose the update. Raises UpdateLost if the options fix their widths."""
    exact = replace(job.options, dtype="float32")
    before, after = (
        map_checkpoint(float_source(files, None, exact, merges=merges), exact).weights
        for merges in (False, True)
    )
    wanted = {name: weight for name, weight in after.items() if not changed.isdisjoint(weight.sources)}
    plan = job.plan
    if not (update := SampledUpdate(plan, before, wanted)):
        return job
    if widened := update.widened(plan, job.options):
        plan = make_plan(
            job.checkpoint, job.family, config, job.model, job.weights, job.options, plan.transforms, widened
        )
        plan = replace(plan, notes=(*plan.notes, cost_note(job.plan, plan)))
    # The checkpoint's own tensors are rounded to its dtype already.
    return replace(job, weights=job.weights | wanted, plan=plan, update_kept=update.checked_share(plan))
