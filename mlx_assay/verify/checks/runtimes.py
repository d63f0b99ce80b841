"""Does the stock runtime, mlx-lm or mlx-vlm, compute the source's function on this folder too?

A departure fails the folder only if the source's config would mend it. Otherwise it is a warning.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mlx_assay.checkpoint import Config
from mlx_assay.errors import InputError
from mlx_assay.log import logger
from mlx_assay.models.registry import family_for, own_families
from mlx_assay.models.text.stock import build_stock_model
from mlx_assay.verify.context import Context
from mlx_assay.verify.diagnose.config import config_cause, differing_keys
from mlx_assay.verify.diagnose.departure import Departure
from mlx_assay.verify.finding import Finding, failed
from mlx_assay.verify.harness.definition import DefinitionError, in_definition
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.streamed import Layout
from mlx_assay.verify.harness.tolerance import gap

_PLACE = "stock runtime"
# mlx-vlm is run as users run it, with every weight in memory.
_MOST_VLM_WEIGHTS = 500_000_000


def check(context: Context) -> Iterator[Finding]:
    config = context.pair.folder.config
    family = family_for(config)
    known = list(map(str, family.deviations(config)))
    if keys := [key for key in ("model_file", "quantize_activations") if config.get(key)]:
        known.append(f"mlx-lm obeys this config's {keys[0]}, which was not verified")
    # For a stock family, the `function` check has already run mlx-lm's definition.
    is_ours = config["model_type"] in own_families() and family.runtime == "mlx-lm"
    if is_ours and (known or any(differing_keys(config, context.pair.source.config))):
        yield _measure_mlx_lm(context, known)
    elif known:
        yield _warning(known, _measure_mlx_vlm(context) if family.runtime == "mlx-vlm" else "")


def _measure_mlx_lm(context: Context, known: list[str]) -> Finding:
    pair, probes, wanted = context.pair, context.probes.exact, context.reference.outputs
    if not _opens(pair, pair.folder.config):
        if cause := config_cause(pair, partial(_opens, pair)):
            rope = "The RoPE setting is wrong. " if cause.involves("rope") else ""
            return failed("config.json", "config", f"mlx-lm cannot open this folder. {rope}{cause}")
        return _warning([*known, "mlx-lm cannot open this folder"], "")
    twin = pair.twin(build=build_stock_model)
    gaps = twin.run([partial(lambda p: gap(p, twin.forward(p), wanted[p]), probe) for probe in probes])
    wrong = {probe: found for probe, found in zip(probes, gaps, strict=True) if not found.agrees}
    for probe, found in wrong.items():
        departure = Departure(pair, context.expected, probe, wanted[probe], found, build_stock_model)
        if fault := departure.config_fault():
            return replace(fault, cause=f"mlx-lm runs this folder wrongly. {fault.cause}")
    error, tokens = max(found.absolute for found in gaps), max(len(probe.ids) for probe in probes)
    measured = f" Its largest logit error on prompts of up to {tokens:,} tokens is {error:.2g}."
    if known or wrong:
        return replace(
            _warning(known or ["mlx-lm departs from PyTorch on this model"], measured), figure=error
        )
    return Finding("passed", _PLACE, f"mlx-lm agrees with PyTorch too.{measured}", figure=error)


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


def _measure_mlx_vlm(context: Context) -> str:
    from mlx_assay.models.vision.stock import stock_logits

    ours = context.measurements.outputs
    probe = next((probe for probe in ours if probe.kind == "image"), None)
    if probe is None or context.pair.weight_count > _MOST_VLM_WEIGHTS:
        return " This was not measured, since mlx-vlm would hold the whole model in float32."
    folder = context.pair.folder.source.path("config.json").parent
    try:
        logits = stock_logits(folder, dict(probe.inputs))
    except InputError as error:
        logger.debug("mlx-vlm did not run:", exc_info=True)
        return f" It could not be measured: {error}".replace(str(folder), folder.name)
    found = gap(probe, {"logits": logits[0, -probe.keep :]}, ours[probe])
    return "" if found.agrees else f" Its largest logit error on the image is {found.absolute:.2g}."


def _warning(departures: list[str], measured: str) -> Finding:
    return Finding("warning", _PLACE, " ".join(f"{departure}." for departure in departures) + measured)
