"""Does the stock runtime open the folder, and compute the source's function over the declared context?

The `function` check holds our model, with the source's weights, to PyTorch. Here the stock runtime is held
to that model in float32, with the folder's weights in both. So no rounding can hide a departure.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.config import context_length
from mlx_assay.log import logger
from mlx_assay.metrics import mean_kl
from mlx_assay.models.family import Deviation
from mlx_assay.models.text.stock import build_stock_model
from mlx_assay.runtimes.process import WorkerFailed
from mlx_assay.tasks.lengths import limits
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.context import Context
from mlx_assay.verify.diagnose.config import config_cause, differing_keys
from mlx_assay.verify.diagnose.departure import Departure
from mlx_assay.verify.finding import Finding, failed
from mlx_assay.verify.harness.definition import DefinitionError, in_definition
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.stock import StockRun, sample_text
from mlx_assay.verify.harness.streamed import Layout
from mlx_assay.verify.harness.tolerance import RECURRENT_SLACK, Gap, gap, is_recurrent
from mlx_assay.verify.report.schema import FLOAT_MAX_KL
from mlx_assay.verify.verdict import RUNTIME

_PLACE = "stock runtime"
# Two resampling filters give pixels that differ by less than this, relatively. A wrong mean or crop does not.
_PIXEL_ERROR = 0.1


def check(context: Context) -> Iterator[Finding]:
    if (stock := context.stock) is None:
        yield Finding("skipped", _PLACE, "No stock runtime has this family.")
    elif isinstance(stock.problem, WorkerFailed):
        cause = f"{stock.runtime} did not run ({stock.problem}). `mlx-assay --debug` shows its output."
        yield Finding("error", _PLACE, cause)
    elif reasons := list(_departures(context, stock)):
        yield _config_fault(context, stock) or failed(_PLACE, RUNTIME, " ".join(reasons))
    else:
        yield _agreement(context, stock)


def _departures(context: Context, stock: StockRun) -> Iterator[str]:
    """A sentence for each way in which the runtime is wrong."""
    known = [found for found in context.deviations if found.tolerance is None and not found.chosen]
    if stock.problem:
        step = "run" if stock.opened else "open, or prepare a picture for," if stock.image else "open"
        yield f"{stock.runtime} cannot {step} this folder ({stock.problem})."
    else:
        assert stock.opened
        if stock.opened.ids is not None:
            wanted = context.tokenizer.encode(sample_text(), add_special_tokens=False, verbose=False)
            if stock.opened.ids != wanted:
                yield f"{stock.runtime}'s tokenizer gives other ids than the source's."
        if wrong := _wrong_logits(context, stock):
            probe = min(wrong, key=lambda probe: (probe.kind != "image", len(probe.ids)))
            where = "on images" if probe.kind == "image" else f"on a prompt of {len(probe.ids):,} tokens"
            error = wrong[probe].absolute
            yield f"{stock.runtime} is wrong {where}: in float32, a logit departs by {error:.2g}."
        if fault := _processor_fault(stock):
            yield f"{stock.runtime} is wrong on images: its processor {fault}."
    yield from (f"{found}." for found in known)


def _wrong_logits(context: Context, stock: StockRun) -> dict[Probe, Gap]:
    config, bounds = context.pair.folder.config, [found.tolerance or 0 for found in context.deviations]
    allowed = max([RECURRENT_SLACK if is_recurrent(config) else 1, *bounds])
    # The `function` check lets our model's departure on a long prompt through. The runtime shares it.
    shared = {
        probe: found
        for probe, found in context.measurements.twin_gaps.items()
        if found.excess > allowed and probe.kind == "long" and len(probe.ids) <= context_length(config)
    }
    is_chosen = any(found.chosen for found in context.deviations)
    # Each of the two runs has its own rounding. LongRoPE's long set is right only past the original context.
    return shared | {
        probe: found
        for probe, found in context.stock_gaps.items()
        if found.excess > 2 * allowed and (not is_chosen or _is_past_rope(probe, config))
    }


def _is_past_rope(probe: Probe, config: Config) -> bool:
    return all(limit.tokens < len(probe.ids) for limit in limits(config) if limit.name == "RoPE limit")


def _processor_fault(stock: StockRun) -> str | None:
    assert stock.opened
    if not (image := stock.image) or not (own := stock.opened.image_inputs):
        return None
    if stock.own_image is None:
        config = stock.pair.folder.config
        marks = [
            config[key] for key in ("image_token_id", "image_token_index") if type(config.get(key)) is int
        ]
        ours, theirs = ((np.isin(ids, marks) | (ids < 0)).sum() for ids in (own["input_ids"], image.ids))
        if ours != theirs:
            return f"makes {ours:,} tokens of the picture, and the source's {theirs:,}"
    pixels, wanted = (list(_pictures(inputs.get("pixel_values"))) for inputs in (own, stock.inputs_of(image)))
    if pixels and [each.shape for each in pixels] == [each.shape for each in wanted]:
        got, right = (np.concatenate([each.ravel() for each in side]) for side in (pixels, wanted))
        error = np.linalg.norm(got - right) / max(float(np.linalg.norm(right)), 1e-30)
        if not error <= _PIXEL_ERROR:
            return f"gives pixels that differ from the source's by {error:.0%}"
    if stock.own_image and (kl := mean_kl(stock.wide[image], stock.wide[stock.own_image])) > FLOAT_MAX_KL:
        return f"prepares the picture in another way, which adds a KL of {kl:.2g}"
    return None


def _pictures(pixels: Any) -> Iterator[np.ndarray]:
    """The arrays of up to three axes that a processor has stacked, or left in lists."""
    if isinstance(pixels, np.ndarray) and pixels.squeeze().ndim <= 3:
        yield pixels.squeeze()
    elif pixels is not None:
        for part in pixels:
            yield from _pictures(part)


def _agreement(context: Context, stock: StockRun) -> Finding:
    assert stock.opened
    notes = [_note(context, found) for found in context.deviations]
    if stock.image and not stock.own_image:
        notes.append(
            f"{stock.runtime} words a prompt with a picture differently from the source's processor."
        )
    if stock.opened.ids is None:
        notes.append(f"With no tokenizer, {stock.runtime} loads only the model.")
    if notes:
        return Finding("warning", _PLACE, " ".join(notes))
    error = max(found.absolute for found in context.stock_gaps.values())
    cause = f"{stock.runtime} opens the folder. Its float32 logits equal the checked ones within {error:.1g}."
    return Finding("passed", _PLACE, cause, figure=error)


def _note(context: Context, deviation: Deviation) -> str:
    if deviation.chosen and context.as_run:
        return f"{deviation}. On short prompts its KL is {context.as_run.kl:.3g}."
    return f"{deviation}."


def _config_fault(context: Context, stock: StockRun) -> Finding | None:
    """The folder's own fault, if mlx-lm would be right with the source's config."""
    pair, wanted = context.pair, context.reference.outputs
    if stock.runtime != "mlx-lm" or not any(differing_keys(pair.folder.config, pair.source.config)):
        return None
    if not _opens(pair, pair.folder.config):
        if cause := config_cause(pair, partial(_opens, pair)):
            rope = "The RoPE setting is wrong. " if cause.involves("rope") else ""
            return failed("config.json", "config", f"mlx-lm cannot open this folder. {rope}{cause}")
        return None
    try:
        twin, probes = pair.twin(build=build_stock_model), context.probes.exact
        gaps = twin.run([partial(lambda p: gap(p, twin.forward(p), wanted[p]), probe) for probe in probes])
        for probe, found in zip(probes, gaps, strict=True):
            departure = Departure(pair, context.expected, probe, wanted[probe], found, build_stock_model)
            if not found.agrees and (fault := departure.config_fault()):
                return replace(fault, cause=f"mlx-lm runs this folder wrongly. {fault.cause}")
    except DefinitionError:
        logger.debug("mlx-lm's definition raised:", exc_info=True)
    return None


def _opens(pair: ModelPair, config: Config) -> bool:
    """Whether mlx-lm builds, from this config, a model whose parameters are the source's."""
    try:
        with in_definition():
            model = build_stock_model(config)
    except DefinitionError:
        logger.debug("mlx-lm cannot build the model:", exc_info=True)
        return False
    shapes = Layout(model, pair.role).shapes.items()
    return all((original := pair.original(name)) and original.shape == shape for name, shape in shapes)
