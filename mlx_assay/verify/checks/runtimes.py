"""Measure mlx-lm or mlx-vlm on a folder that we run with a definition of our own."""

from functools import partial

from mlx_assay.errors import InputError
from mlx_assay.models.registry import family_for, own_families
from mlx_assay.models.stock import build_stock_model
from mlx_assay.reference.cache import Arrays
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.checks.function import Departure
from mlx_assay.verify.context import BUILD_ERRORS, ModelPair
from mlx_assay.verify.diagnose.config import config_cause, differing_keys
from mlx_assay.verify.finding import Fault
from mlx_assay.verify.harness.expected import Expected
from mlx_assay.verify.harness.streamed import Layout, Outputs
from mlx_assay.verify.harness.tolerance import gap
from mlx_assay.verify.report.schema import Check

_NAME = "stock runtime"
# mlx-vlm is run as users run it, with every weight in memory.
_MOST_VLM_WEIGHTS = 500_000_000


def check_stock(
    subject: ModelPair, probes: dict[Probe, Arrays], expected: Expected, ours: dict[Probe, Outputs]
) -> list[Check] | Fault:
    """A departure is a fault only if the source's config would mend it. `ours` holds the folder's results."""
    config = subject.folder.config
    family = family_for(config)
    known = list(map(str, family.deviations(config)))
    if keys := [key for key in ("model_file", "quantize_activations") if config.get(key)]:
        known = [*known, f"mlx-lm obeys this config's {keys[0]}, which was not verified"]
    if family.runtime == "mlx-vlm":
        return _checks(known, _measure_vlm(subject, ours)) if known else []
    is_ours = config["model_type"] in own_families() and family.runtime == "mlx-lm"
    if not is_ours or not (known or any(differing_keys(config, subject.source.config))):
        return _checks(known, "")

    def opens(config: dict) -> bool:
        try:
            shapes = Layout(build_stock_model(config)).shapes.items()
            return all(
                (original := subject.original(name)) and original.shape == shape for name, shape in shapes
            )
        except BUILD_ERRORS:
            return False

    if not opens(config):
        if cause := config_cause(subject, opens):
            rope = "The RoPE setting is wrong. " if "rope" in cause else ""
            return Fault("config.json", "config", f"mlx-lm cannot open this folder. {rope}{cause}")
        return _checks([*known, "mlx-lm cannot open this folder"], "")
    twin = subject.twin(build=build_stock_model)
    gaps = twin.run([partial(lambda p: gap(p, twin.forward(p), probes[p]), probe) for probe in probes])
    wrong = {probe: found for probe, found in zip(probes, gaps, strict=True) if not found.agrees}
    for probe, found in wrong.items():
        if fault := Departure(
            subject, expected, probe, probes[probe], found, build_stock_model
        ).config_fault():
            return fault._replace(cause=f"mlx-lm runs this folder wrongly. {fault.cause}")
    error, tokens = max(found.absolute for found in gaps), max(len(probe.ids) for probe in probes)
    measured = f" Its largest logit error on prompts of up to {tokens:,} tokens is {error:.2g}."
    if known or wrong:
        return _checks(known or ["mlx-lm departs from PyTorch on this model"], measured)
    return [Check(name=_NAME, status="passed", detail=f"mlx-lm agrees with PyTorch too.{measured}")]


def _measure_vlm(subject: ModelPair, ours: dict[Probe, Outputs]) -> str:
    from mlx_assay.models.vision.stock import stock_logits

    probe = next((probe for probe in ours if probe.kind == "image"), None)
    if probe is None or subject.weight_count > _MOST_VLM_WEIGHTS:
        return " This was not measured, since mlx-vlm would hold the whole model in float32."
    folder = subject.folder.source.path("config.json").parent
    try:
        logits = stock_logits(folder, dict(probe.inputs))
    except InputError as error:
        return f" It could not be measured: {error}".replace(str(folder), folder.name)
    found = gap(probe, {"logits": logits[0, -probe.keep :]}, ours[probe])
    return "" if found.agrees else f" Its largest logit error on the image is {found.absolute:.2g}."


def _checks(differences: list[str], measured: str) -> list[Check]:
    sentences = " ".join(f"{difference}." for difference in differences)
    return [Check(name=_NAME, status="warning", detail=sentences + measured)] if differences else []
