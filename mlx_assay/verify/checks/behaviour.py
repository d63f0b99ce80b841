"""Does the folder agree with itself when it is called as a runtime calls it?

That is with a KV cache, and in a padded batch.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint.config import text_section
from mlx_assay.errors import InputError
from mlx_assay.log import logger, progress
from mlx_assay.models.registry import own_families
from mlx_assay.quantize.kv import make_cache
from mlx_assay.tasks.lengths import limits, rope_scaling
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.context import Context
from mlx_assay.verify.diagnose.raised import blame_folder
from mlx_assay.verify.finding import UNEXPLAINED, Finding, failed
from mlx_assay.verify.harness.definition import DefinitionError
from mlx_assay.verify.harness.streamed import Call, StreamedModel, tapped
from mlx_assay.verify.harness.tolerance import MIXTURE_SLACK, RECURRENT_SLACK, gap
from mlx_assay.verify.harness.watch import is_mixture

Experiment = Callable[[StreamedModel], Finding]

_DECODED_TOKENS, _PADDING = 24, 5


def check(context: Context) -> Iterator[Finding]:
    if not (experiments := list(_experiments(context))):
        return
    runner = context.pair.runner(context.read)

    def attempt(experiment: Experiment) -> Finding | DefinitionError:
        try:
            return experiment(runner)
        except DefinitionError as error:
            return error

    with progress("Running the folder with a cache", 4) as advance:
        results = runner.run([partial(attempt, experiment) for experiment in experiments], advance)
    for experiment, result in zip(experiments, results, strict=True):
        if isinstance(result, DefinitionError):
            yield blame_folder(context.pair, context.read, result, experiment)
        else:
            yield result


def _experiments(context: Context) -> Iterator[Experiment]:
    if not context.pair.predicts_tokens:
        return
    config, probes = context.pair.source.config, context.probes
    # Our own definitions must take a padded batch. A stock one need not.
    is_stock = context.pair.folder.config["model_type"] not in own_families()
    # With bidirectional attention, feeding a prompt in pieces rightly changes its logits.
    if text_section(config).get("use_bidirectional_attention") is not True:
        brief = Probe.of("short", probes.first.ids[:_DECODED_TOKENS])
        yield partial(_cached_decoding, brief, len(brief.ids) - 1)
        if len(brief.ids) > 2:
            yield partial(_padded_batch, brief, is_stock)
        longest = max((p for p in probes.exact if p.kind != "image"), key=lambda probe: len(probe.ids))
        crossed = [limit.tokens for limit in limits(config) if limit.tokens < len(longest.ids)]
        # Dynamic NTK scaling gives cached keys other angles than prefill does, in transformers too.
        if crossed and "dynamic" not in rope_scaling(config).values():
            yield partial(_cached_decoding, longest, min(crossed) - 1)


def _cached_decoding(probe: Probe, first: int, runner: StreamedModel) -> Finding:
    """Feed `first` tokens, then all but the last, then the last. Compare with feeding them all at once."""
    ids = mx.array(probe.inputs["input_ids"])
    whole, slack = _last_logits(runner, probe.ids)
    cache = _small_cache(runner)
    for start, stop in pairwise(sorted({0, first, ids.shape[1] - 1, ids.shape[1]})):
        with tapped(runner.keeping(1, stop - start)):
            logits = np.asarray(runner.step(ids[:, start:stop], cache)[0, -1:])
    error, excess = gap(probe, {"logits": logits}, {"logits": whole})
    if excess > slack:
        cause = f"Cached decoding departs from prefill by {error:.2g} at token {len(probe.ids):,}."
        return failed("cache", "cache", f"{cause} {UNEXPLAINED}", error)
    place = f"cached decoding, {len(probe.ids):,} tokens"
    return Finding("passed", place, f"It equals prefill within {error:.1g}.", figure=error)


def _padded_batch(probe: Probe, is_stock: bool, runner: StreamedModel) -> Finding:
    place, rows = "padded batch", [probe.ids, probe.ids[min(_PADDING, len(probe.ids) - 2) :]]
    padding = [len(probe.ids) - len(row) for row in rows]
    alone, slack = _last_logits(runner, rows[1])
    ids = mx.array(np.stack([np.pad(row, (pad, 0)) for row, pad in zip(rows, padding, strict=True)]))
    try:
        cache = _small_cache(runner, padding)
        mx.eval(runner.step(ids[:, :-1], cache))
        logits = np.asarray(runner.step(ids[:, -1:], cache)[1])
    except (DefinitionError, InputError):  # `make_cache` refuses a kind of cache that cannot be padded.
        if not is_stock:
            raise
        logger.debug("The padded batch raised:", exc_info=True)
        return Finding("skipped", place, "MLX's definition of this model takes no padded batch.")
    error, excess = gap(probe, {"logits": logits}, {"logits": alone})
    if excess > slack:
        cause = f"A padded row departs from the same prompt alone by {error:.2g}. Run prompts singly."
        return Finding("warning", place, cause, figure=error)
    return Finding("passed", place, f"A padded row equals it alone within {error:.1g}.", figure=error)


def _small_cache(runner: StreamedModel, padding: list[int] | None = None) -> list[Any]:
    """Caches grow by 256 tokens at a time, which in a deep model outweighs a layer."""
    cache = make_cache(runner.model, None, padding)
    for layer in cache:
        if hasattr(layer, "step"):
            layer.step = 32
    return cache


def _last_logits(runner: StreamedModel, ids: np.ndarray) -> tuple[np.ndarray, float]:
    """The last token's logits `[1, vocabulary]`, and the multiple of the usual tolerance that they get."""
    mixtures = []

    def noting(call: Call) -> Any:
        mixtures.append(is_mixture(call))
        return call.run()

    logits = runner.forward(Probe.of("last", ids, keep=1), noting)["logits"]
    return logits, MIXTURE_SLACK if any(mixtures) else RECURRENT_SLACK
