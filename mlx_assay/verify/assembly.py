"""Assemble the report from the findings, and from the figures that the checks shared."""

import math
import platform
from collections.abc import Sequence
from importlib.metadata import version

import mlx.core as mx

from mlx_assay import __version__
from mlx_assay.convert.record import SENSITIVITY
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding, module_of
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.parameters import Parameter
from mlx_assay.verify.report.schema import (
    ConversionResult,
    Divergence,
    ModuleWidth,
    Report,
    SourceName,
    StoredFinding,
)
from mlx_assay.verify.verdict import KV, LOSS, Verdict
from mlx_assay.verify.weights.audit import Match, is_calibrated

_PACKAGES = ("mlx", "mlx-lm", "torch", "transformers")


def assemble_report(
    context: Context, findings: Sequence[Finding], result: Verdict, source_stamp: str | None
) -> Report:
    folder, source = context.pair.folder, context.pair.source.checkpoint.source
    # The loss and the KV cache have fields of their own. Failures are listed first.
    listed = [finding for finding in findings if finding.kind not in (LOSS, KV)]
    listed.sort(key=lambda finding: finding.status != "failed")
    report = Report(
        passed=result.status == "passed",
        verdict=result.text,
        name=SourceName.of(folder.source.id, None).id,
        source=SourceName.of(source.id, source.revision),
        source_stamp=source_stamp,
        source_is_copy=context.source_is_copy,
        files=context.files,
        bytes=sum(folder.source.files[name] for name in set(folder.shard_of.values())),
        settings=context.settings,
        conversion=ConversionResult(passed=result.fault is None, max_abs_error=None),
        warnings=[finding.cause for finding in listed if finding.status == "warning"],
        checks=[_stored(finding) for finding in listed],
        versions={"mlx-assay": __version__}
        | {package: version(package) for package in _PACKAGES}
        | {"platform": f"{platform.system()} {platform.machine()}, {mx.default_device().type.name.upper()}"},
    )
    if fault := result.fault:
        report.first_divergence = Divergence(
            layer=fault.layer, module=fault.place, cause=fault.cause, kind=fault.kind
        )
    if context.runs:
        _add_figures(report, context, findings)
    return report


def _stored(finding: Finding) -> StoredFinding:
    assert finding.status != "error", "a run with an error has no report"
    return StoredFinding(name=finding.place, status=finding.status, detail=finding.cause)


def _add_figures(report: Report, context: Context, findings: Sequence[Finding]) -> None:
    measured, parameters = context.measurements, context.parameters
    gaps = measured.twin_gaps
    if any(finding.check == "weights" and finding.status == "failed" for finding in findings):
        report.conversion.weights, gaps = "wrong", measured.folder_gaps
    elif context.worst_match == Match.CHANGED or is_calibrated(parameters, context.matches):
        report.conversion.weights = "calibrated"
    else:
        report.conversion.weights = "exact" if measured.is_exact else "rounded"
    error = max(gap.absolute for gap in gaps.values())
    report.conversion.max_abs_error = error if math.isfinite(error) else None

    if any(parameter.width for parameter in parameters.values()):
        report.quantization = context.loss
    else:
        report.rounding = context.loss
    if any(finding.kind == KV for finding in findings):
        report.kv = context.kv_loss
    report.greedy, report.layers = measured.greedy, measured.layers()
    if shares := [layer.experts_changed for layer in report.layers if layer.experts_changed is not None]:
        report.experts_changed = sum(shares) / len(shares)
    report.widths = _widths(context.pair, parameters)
    count = sum(math.prod(parameter.shape) for parameter in parameters.values())
    report.bits_per_weight = 8 * sum(parameter.nbytes for parameter in parameters.values()) / count


def _widths(pair: ModelPair, weights: dict[str, Parameter]) -> list[ModuleWidth]:
    measured = pair.folder.json(SENSITIVITY).get("modules")
    widths = []
    for name, parameter in weights.items():
        if len(parameter.shape) > 1 and name.endswith(".weight"):
            entry = measured.get(module_of(name)) if isinstance(measured, dict) else None
            entry = entry if isinstance(entry, dict) else {}
            widths.append(
                ModuleWidth(
                    module=module_of(name),
                    layer=pair.layout.layer_of(name),
                    width=str(parameter.width or parameter.parts[0].dtype.name),
                    bits=8 * parameter.nbytes / max(1, math.prod(parameter.shape)),
                    bytes=parameter.nbytes,
                    **{
                        key: entry[key]
                        for key in ("kl", "kl_at_4_bits")
                        if isinstance(entry.get(key), int | float)
                    },
                )
            )
    return widths
