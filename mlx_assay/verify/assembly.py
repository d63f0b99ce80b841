"""Assemble the report from the findings, and from the figures that the checks shared."""

import math
import platform
from collections.abc import Sequence
from importlib.metadata import version

import mlx.core as mx

from mlx_assay import __version__
from mlx_assay.convert.record import SENSITIVITY
from mlx_assay.runtimes import mlx_whisper, swift
from mlx_assay.tasks.task import TaskName, task_named
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding, module_of
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.parameters import Parameter
from mlx_assay.verify.report.schema import (
    AsRun,
    ConversionResult,
    Divergence,
    ModuleWidth,
    Report,
    RuntimeVerdict,
    SourceName,
    StoredFinding,
)
from mlx_assay.verify.tasks.context import TaskContext, TaskRun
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
        task=_task(context.pair),
        grade="poor",
        runtimes=_runtimes(context, findings, result),
        advice=context.advice,
        draft_agreement=next(
            (
                f.figure
                for f in findings
                if f.check == "draft" and f.status != "failed" and f.figure is not None
            ),
            None,
        ),
        loss_shares=context.loss_shares,
        behaviour=context.behaviour,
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
    if context.has_figures:
        _add_figures(report, context, findings)
    return report


def _task(pair: ModelPair) -> TaskName:
    if task := pair.source.family.task:
        return task
    if not pair.predicts_tokens:
        return "clip"
    return "vision" if pair.source.family.image_inputs and not pair.is_text_only else "text"


def _runtimes(context: Context, findings: Sequence[Finding], result: Verdict) -> dict[str, RuntimeVerdict]:
    """Only the runtime that a downloader would take is run. A loss past the limit fails it, and ours too."""
    pair, task = context.pair, _task(context.pair)
    kind, name = task_named(task), pair.runtime
    runs = [finding for finding in findings if finding.check == "runtimes"]
    stock = min(runs, key=lambda finding: finding.status != "failed", default=None)
    lost = next((each for each in findings if each.kind == LOSS and each.status == "failed"), None)
    if result.fault:
        ours = theirs = RuntimeVerdict(status="failed", detail="The folder is not the source's model.")
    else:
        assert stock
        ours = RuntimeVerdict(status="passed", detail=f"Its float32 {kind.outputs} equal PyTorch's.")
        if long := next(
            (each for each in findings if each.check == "function" and each.status == "warning"), None
        ):
            ours = RuntimeVerdict(status="failed", detail=long.cause)
        theirs = RuntimeVerdict(status=_stored(stock).status, detail=stock.cause)
        if lost and theirs.is_right:
            past = (
                lost.cause
                if lost.figure is None
                else f"Its {kind.loss} of {lost.figure:.3g} is past the limit."
            )
            theirs = RuntimeVerdict(status="failed", detail=past)
        if (
            lost
            and lost.figure is not None
            and (context.stock_is_faithful or (context.loss and not context.loss.passed))
        ):
            ours = RuntimeVerdict(status="failed", detail="The folder loses more than the limit.")
    rest = {"mlx-whisper" if task == "speech" else "swift": _by_its_source(pair, result), "mlx-assay": ours}
    if kind.runtime:
        return {kind.runtime: theirs} | rest
    unused = f"Not run: {name} runs this folder." if name else "It has no definition of this family."
    verdicts = dict.fromkeys(("mlx-lm", "mlx-vlm"), RuntimeVerdict(status="skipped", detail=unused))
    return verdicts | ({name: theirs} if name else {}) | rest


def _by_its_source(pair: ModelPair, result: Verdict) -> RuntimeVerdict:
    """For the runtime that is never run: mlx-whisper for speech, and else Swift."""
    folder, task = pair.folder, _task(pair)
    if result.fault:
        return RuntimeVerdict(status="failed", detail="Not run. The folder is not the source's model.")
    if task == "speech":
        found = list(mlx_whisper.obstacles(folder))
    elif swift.has_family(folder.config, task):
        found = list(swift.obstacles(folder.config, folder.source.files))
        found += swift.embedder_obstacles(folder) if task in ("embedding", "reranking") else []
    else:
        return RuntimeVerdict(status="skipped", detail="Not run. It has no definition of this family.")
    if found:
        return RuntimeVerdict(status="failed", detail=f"Not run. By its source, it {'; it '.join(found)}.")
    return RuntimeVerdict(status="skipped", detail="Not run. It has the family, and its loader's files.")


def _stored(finding: Finding) -> StoredFinding:
    assert finding.status != "error", "a run with an error has no report"
    return StoredFinding(name=finding.place, status=finding.status, detail=finding.cause)


def _add_figures(report: Report, context: Context, findings: Sequence[Finding]) -> None:
    measured, parameters = context.measurements, context.parameters
    gaps = measured.twin_gaps
    if any(finding.check == "weights" and finding.status == "failed" for finding in findings):
        report.conversion.weights, gaps = "wrong", measured.folder_gaps
    elif context.worst_match == Match.CHANGED or is_calibrated(context.pair, parameters, context.matches):
        report.conversion.weights = "calibrated"
    else:
        report.conversion.weights = "exact" if measured.is_exact else "rounded"
    error = max(gap.absolute for gap in gaps.values())
    report.conversion.max_abs_error = error if math.isfinite(error) else None

    report.kl_limit = context.max_kl
    if as_run := context.as_run:
        report.as_run = AsRun(kl=as_run.kl, top1=as_run.top1)
    if graded := as_run or (None if context.stock else context.loss):
        report.grade = report.kind.grade_of(graded.kl)
    elif report.task == "clip" and report.conversion.passed:
        # A vector with a relative error of e has a cosine of 1 - e²/2, which stands in for a tower's KL.
        moved = max((each.figure or 0 for each in findings if each.place == "embeddings"), default=0)
        report.grade = report.kind.grade_of(moved**2 / 2)
    if isinstance(context, TaskContext) and as_run and isinstance(context.stock_run, TaskRun):
        report.figures = {name: float(value) for name, value in context.stock_run.figures.items()}
    if context.is_quantized:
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
