"""When a dtype breaks a model: where its activations overflow, and which other dtypes pass."""

from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint.arrays import mlx_dtype
from mlx_assay.convert.options import NO_ADAPTER
from mlx_assay.errors import InputError
from mlx_assay.log import logger
from mlx_assay.runtimes.process import RuntimeRaised
from mlx_assay.verify.context import Context
from mlx_assay.verify.diagnose.advice import recorded_options
from mlx_assay.verify.harness.definition import DefinitionError
from mlx_assay.verify.harness.scores import summarize
from mlx_assay.verify.harness.streamed import Call, first_array
from mlx_assay.verify.report.schema import Advice

_ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


def passing_dtypes(context: Context) -> dict[str, float]:
    """Run the stock runtime in each other dtype. The KL of those that pass, the smallest folder first.

    A float folder gets the source's weights, as a new conversion would. A quantized one keeps its codes.
    """
    assert context.stock
    old, passing = context.dtype.name, {}
    for new in _ITEM_BYTES.keys() - {old}:
        try:
            scores = context.stock.trial(old, new, context.reference, from_source=not context.is_quantized)
        except RuntimeRaised:
            logger.debug("The runtime raised in %s:", new, exc_info=True)
            continue
        if (loss := summarize(scores, context.max_kl)) and loss.passed:
            passing[new] = loss.kl
    return dict(sorted(passing.items(), key=lambda item: (_ITEM_BYTES[item[0]], item[1])))


def as_advice(context: Context, passing: dict[str, float]) -> list[Advice]:
    """Empty if no flags are known to make this folder again."""
    folder = context.pair.folder
    try:
        options = recorded_options(context)
    except InputError:
        return []
    # A flag must not name a local file, and a budget would choose its widths afresh.
    is_repeatable = (
        options.adapter in (None, NO_ADAPTER) and options.method == "rtn" and not options.has_budget
    )
    if not is_repeatable or (context.is_quantized and options == options.unquantized()):
        return []
    flags = replace(options, dtype=None).as_flags()
    size = sum(folder.source.files[name] for name in set(folder.shard_of.values()))
    count = sum(tensor.size for tensor in folder.tensors.values() if tensor.dtype == context.dtype)
    return [
        Advice(
            flags=[*flags, "--dtype", new],
            kl=kl,
            bytes=size + count * (_ITEM_BYTES[new] - context.dtype.itemsize),
        )
        for new, kl in passing.items()
    ]


def first_overflow(context: Context) -> str | None:
    """The first module whose output is not finite, once each layer's output is rounded to the dtype."""
    runner, narrow, found = context.pair.runner(context.read), mlx_dtype(context.dtype), []

    def narrowing(call: Call) -> Any:
        output = call.run()
        if (
            isinstance(output, mx.array)
            and output.dtype == mx.float32
            and "weight" in runner.modules[call.path]
        ):
            output = output.astype(narrow)
        if (result := first_array(output)) is not None and not mx.isfinite(result).all().item():
            found.append(call.path)
        return output

    try:
        [outputs] = runner.run([partial(runner.forward, context.probes.first, narrowing)])
    except DefinitionError:
        logger.debug("Mixing %s with float32 raised:", context.dtype.name, exc_info=True)
        return None
    with np.errstate(over="ignore"):
        return next(
            iter(found), None if np.isfinite(outputs["logits"].astype(context.dtype)).all() else "lm_head"
        )
