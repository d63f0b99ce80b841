"""Does the folder agree with itself when it is called as a runtime calls it?

That is with a KV cache, and in a padded batch.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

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


class Experiment(NamedTuple):
    """Two ways to the last token's logits, which must agree."""

    probe: Probe
    stepwise: Callable[[StreamedModel], np.ndarray | Finding]
    """The way that a runtime takes, or why it does not apply. The other way is to feed `probe` at once."""
    judge: Callable[[Probe, float, bool], Finding]
    """It is given the largest error, and whether that is only rounding."""


_DECODED_TOKENS, _PADDING = 24, 5
_BYPASSED = "MLX's definition decodes without calling its layers, so they cannot be loaded one at a time."


def check(context: Context) -> list[Finding]:
    """A cache or a mask is right or wrong whatever the widths, so a set needs only one folder to pass."""
    twin = context.measurements.twin
    if twin and twin.decoding:
        return twin.decoding
    findings = list(_findings(context))
    if twin and all(finding.status == "passed" for finding in findings):
        twin.decoding = findings
    return findings


def _findings(context: Context) -> Iterator[Finding]:
    if not (experiments := list(_experiments(context))):
        return
    runner = context.pair.runner(context.read)

    def attempt(way: Callable[[StreamedModel], Any]) -> Any:
        try:
            return way(runner)
        except DefinitionError as error:
            return error

    # As passes of their own, the two ways share each load of a layer.
    ways = [way for each in experiments for way in (partial(_last_logits, each.probe.ids), each.stepwise)]
    with progress("Running the folder with a cache", 2) as advance:
        results = runner.run([partial(attempt, way) for way in ways], advance)
    slack = MIXTURE_SLACK if context.measurements.is_mixture else RECURRENT_SLACK
    for at, (probe, _, judge) in enumerate(experiments):
        whole, stepped = results[2 * at : 2 * at + 2]
        if isinstance(whole, DefinitionError):
            yield blame_folder(context.pair, context.read, whole, ways[2 * at])
        elif isinstance(stepped, DefinitionError):
            yield blame_folder(context.pair, context.read, stepped, ways[2 * at + 1])
        elif isinstance(stepped, Finding):
            yield stepped
        else:
            error, excess = gap(probe, {"logits": stepped}, {"logits": whole})
            yield judge(probe, error, excess <= slack)


def _experiments(context: Context) -> Iterator[Experiment]:
    if not context.pair.predicts_tokens:
        return
    config, probes = context.pair.source.config, context.probes
    # Our own definitions must take a padded batch. A stock one need not.
    is_stock = context.pair.folder.config["model_type"] not in own_families()
    # With bidirectional attention, feeding a prompt in pieces rightly changes its logits.
    if text_section(config).get("use_bidirectional_attention") is not True:
        brief = Probe.of("short", probes.first.ids[:_DECODED_TOKENS])
        yield Experiment(brief, partial(_cached_decoding, brief, len(brief.ids) - 1), _judge_decoding)
        if len(brief.ids) > 2:
            shorter = Probe.of("short", brief.ids[min(_PADDING, len(brief.ids) - 2) :])
            yield Experiment(
                shorter, partial(_padded_batch, [brief.ids, shorter.ids], is_stock), _judge_batch
            )
        longest = max((p for p in probes.exact if p.kind != "image"), key=lambda probe: len(probe.ids))
        crossed = [limit.tokens for limit in limits(config) if limit.tokens < len(longest.ids)]
        # Dynamic NTK scaling gives cached keys other angles than prefill does, in transformers too.
        if crossed and "dynamic" not in rope_scaling(config).values():
            yield Experiment(longest, partial(_cached_decoding, longest, min(crossed) - 1), _judge_decoding)


def _cached_decoding(probe: Probe, first: int, runner: StreamedModel) -> np.ndarray | Finding:
    """Feed `first` tokens, then all but the last, then the last."""
    ids = mx.array(probe.inputs["input_ids"])
    cache = _small_cache(runner)
    for start, stop in pairwise(sorted({0, first, ids.shape[1] - 1, ids.shape[1]})):
        if (logits := _step(runner, ids[:, start:stop], cache)) is None:
            return Finding("skipped", "cached decoding", _BYPASSED)
        last = np.asarray(logits[0, -1:])
    return last


def _step(runner: StreamedModel, ids: mx.array, cache: list[Any]) -> mx.array | None:
    """None if no layer was called, since only a call loads a layer's weights."""
    called = set()

    def noting(call: Call) -> Any:
        called.add(call.path)
        return call.run()

    with tapped(runner.keeping(1, ids.shape[1], noting)):
        logits = runner.step(ids, cache)
        mx.eval(logits)
    return None if runner.layout.layers and called.isdisjoint(runner.layout.layers) else logits


def _judge_decoding(probe: Probe, error: float, agrees: bool) -> Finding:
    if not agrees:
        cause = f"Cached decoding departs from prefill by {error:.2g} at token {len(probe.ids):,}."
        return failed("cache", "cache", f"{cause} {UNEXPLAINED}", error)
    place = f"cached decoding, {len(probe.ids):,} tokens"
    return Finding("passed", place, f"It equals prefill within {error:.1g}.", figure=error)


def _padded_batch(rows: list[np.ndarray], is_stock: bool, runner: StreamedModel) -> np.ndarray | Finding:
    padding = [len(rows[0]) - len(row) for row in rows]
    ids = mx.array(np.stack([np.pad(row, (pad, 0)) for row, pad in zip(rows, padding, strict=True)]))
    try:
        cache = _small_cache(runner, padding)
        mx.eval(runner.step(ids[:, :-1], cache))
        logits = _step(runner, ids[:, -1:], cache)
        return Finding("skipped", "padded batch", _BYPASSED) if logits is None else np.asarray(logits[1])
    except (DefinitionError, InputError):  # `make_cache` refuses a kind of cache that cannot be padded.
        if not is_stock:
            raise
        logger.debug("The padded batch raised:", exc_info=True)
        return Finding("skipped", "padded batch", "MLX's definition of this model takes no padded batch.")


def _judge_batch(_: Probe, error: float, agrees: bool) -> Finding:
    place = "padded batch"
    if not agrees:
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


def _last_logits(ids: np.ndarray, runner: StreamedModel) -> np.ndarray:
    """`[1, vocabulary]`."""
    return runner.forward(Probe.of("last", ids, keep=1))["logits"]
