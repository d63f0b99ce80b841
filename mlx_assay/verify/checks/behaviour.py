"""The folder against itself, in the ways that a runtime really calls it."""

from itertools import pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint.arrays import mlx_dtype
from mlx_assay.metrics import mean_kl
from mlx_assay.quantize.kv import make_cache
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.context import BUILD_ERRORS
from mlx_assay.verify.diagnose.layers import is_mixture
from mlx_assay.verify.finding import UNEXPLAINED, Fault
from mlx_assay.verify.report.schema import Check
from mlx_assay.verify.runner import Call, StreamedModel, first_array, tapped
from mlx_assay.verify.tolerance import RECURRENT_SLACK, gap

_PADDING = 5
# An earlier token may change experts on a tie, which moves the last one a little.
_MIXTURE_SLACK = 100
_NOTABLE_KL = 0.05


def cached_decoding(runner: StreamedModel, probe: Probe, first: int) -> Check | Fault:
    """`first` tokens, then the rest but one, then the last, against all in one call."""
    ids, name = mx.array(probe.inputs["input_ids"]), f"cached decoding, {len(probe.ids):,} tokens"
    whole, slack = _last_logits(runner, probe.ids)
    cache = _small_cache(runner)
    for start, stop in pairwise(sorted({0, first, ids.shape[1] - 1, ids.shape[1]})):
        with tapped(runner.keeping(1, stop - start)):
            logits = np.asarray(runner.model(ids[:, start:stop], cache=cache)[0, -1:])
    found = gap(probe, {"logits": logits}, {"logits": whole})
    if found.excess > slack:
        cause = f"Cached decoding departs from prefill by {found.absolute:.2g} at token {len(probe.ids):,}."
        return Fault("cache", "cache", f"{cause} {UNEXPLAINED}")
    return Check(name=name, status="passed", detail=f"It equals prefill within {found.absolute:.1g}.")


def padded_batch(runner: StreamedModel, probe: Probe) -> Check:
    name, rows = "padded batch", [probe.ids, probe.ids[min(_PADDING, len(probe.ids) - 2) :]]
    padding = [len(probe.ids) - len(row) for row in rows]
    alone, slack = _last_logits(runner, rows[1])
    ids = mx.array(np.stack([np.pad(row, (pad, 0)) for row, pad in zip(rows, padding, strict=True)]))
    try:
        cache = _small_cache(runner, padding)
        mx.eval(runner.model(ids[:, :-1], cache=cache))
        logits = np.asarray(runner.model(ids[:, -1:], cache=cache)[1])
    except BUILD_ERRORS:
        return Check(
            name=name, status="skipped", detail="MLX's definition of this model takes no padded batch."
        )
    found = gap(probe, {"logits": logits}, {"logits": alone})
    if found.excess > slack:
        detail = (
            f"A padded row departs from the same prompt alone by {found.absolute:.2g}. Run prompts singly."
        )
        return Check(name=name, status="warning", detail=detail)
    return Check(
        name=name, status="passed", detail=f"A padded row equals it alone within {found.absolute:.1g}."
    )


def in_own_dtype(runner: StreamedModel, probe: Probe, dtype: np.dtype) -> np.ndarray | Fault | None:
    """The logits with activations in this dtype. Products are summed in float32, as a GPU sums them.

    None if the definition cannot mix the two.
    """
    narrow, outputs = mlx_dtype(dtype), []

    def narrowing(call: Call) -> Any:
        output = call.run()
        if (
            isinstance(output, mx.array)
            and output.dtype == mx.float32
            and "weight" in runner.modules[call.path]
        ):
            output = output.astype(narrow)
        if dtype == np.float16 and (result := first_array(output)) is not None:
            outputs.append((call.path, mx.isfinite(result).all().item()))
        return output

    try:
        logits = runner.forward(probe, narrowing)["logits"]
    except BUILD_ERRORS:
        return None
    with np.errstate(over="ignore"):
        logits = logits.astype(dtype).astype(np.float32)
    if np.isfinite(logits).all():
        return logits
    module = next((path for path, finite in outputs if not finite), "lm_head")
    if dtype == np.float16:
        return Fault(
            module, "overflow", "A float16 overflow: activations pass 65,504 here. Use --dtype bfloat16."
        )
    return Fault(module, "nan", f"The logits hold NaN in {dtype.name}. Use --dtype float32.")


def dtype_check(dtype: np.dtype, narrow: np.ndarray | None, wide: np.ndarray) -> Check:
    name = f"{dtype.name} activations"
    if narrow is None:
        return Check(name=name, status="skipped", detail=f"This definition could not be run in {dtype.name}.")
    kl = mean_kl(wide, narrow)
    detail = f"Running in {dtype.name} adds a KL of {kl:.2g} to running in float32."
    return Check(name=name, status="warning" if kl > _NOTABLE_KL else "passed", detail=detail)


def _small_cache(runner: StreamedModel, padding: list[int] | None = None) -> list[Any]:
    """Caches grow by 256 tokens at a time, which in a deep model outweighs a layer."""
    cache = make_cache(runner.model, None, padding)
    for layer in cache:
        if hasattr(layer, "step"):
            layer.step = 32
    return cache


def _last_logits(runner: StreamedModel, ids: np.ndarray) -> tuple[np.ndarray, float]:
    """They, and how many times float32's rounding another way of computing them may differ by."""
    mixtures = []

    def noting(call: Call) -> Any:
        mixtures.append(is_mixture(call))
        return call.run()

    logits = runner.forward(Probe.of("last", ids, keep=1), noting)["logits"]
    return logits, _MIXTURE_SLACK if any(mixtures) else RECURRENT_SLACK
