"""Every check of one folder, in the order that a fault would show, as a Report."""

import math
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version

import mlx.core as mx

from mlx_assay import __version__
from mlx_assay.convert.record import SENSITIVITY
from mlx_assay.errors import InputError
from mlx_assay.quantize.kv.profile.loss import kv_loss
from mlx_assay.reference.cache import ReferenceCache
from mlx_assay.verify.checks.calibrated import Changes
from mlx_assay.verify.checks.function import check_arithmetic, run_fault
from mlx_assay.verify.checks.loss import summarize
from mlx_assay.verify.checks.runtimes import check_stock
from mlx_assay.verify.checks.structure import fitted_weights, metadata_fault
from mlx_assay.verify.checks.tokenizer import check_companions
from mlx_assay.verify.checks.weights import Match, audit, is_calibrated
from mlx_assay.verify.context import RUN_ERRORS, ModelPair, ProbeOptions, prepare
from mlx_assay.verify.finding import Fault, module_of
from mlx_assay.verify.identity import COPY_WARNING, is_copy, source_stamp
from mlx_assay.verify.measurements import Measurements
from mlx_assay.verify.parameters import Parameter
from mlx_assay.verify.report.schema import (
    Check,
    ConversionResult,
    Divergence,
    ModuleWidth,
    Report,
    SourceName,
    VerifySettings,
    file_hashes,
)
from mlx_assay.verify.verdict import conclude

_PACKAGES = ("mlx", "mlx-lm", "torch", "transformers")


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """It warns of sound configs, such as Phi-3.5-MoE's, each time that it reads one."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def examine(subject: ModelPair, cache: ReferenceCache, ask: ProbeOptions, settings: VerifySettings) -> Report:
    folder, source = subject.folder, subject.source.checkpoint.source
    report = Report(
        passed=False,
        verdict="",
        name=SourceName.of(folder.source.id, None).id,
        source=SourceName.of(source.id, source.revision),
        source_stamp=source_stamp(source.id),
        source_is_copy=is_copy(subject.source.checkpoint, folder),
        files={},
        bytes=sum(folder.source.files[name] for name in set(folder.shard_of.values())),
        settings=settings,
        conversion=ConversionResult(passed=False, max_abs_error=None),
        versions={"mlx-assay": __version__}
        | {package: version(package) for package in _PACKAGES}
        | {"platform": f"{platform.system()} {platform.machine()}, {mx.default_device().type.name.upper()}"},
    )
    with ThreadPoolExecutor(1) as pool, _quiet_transformers():
        hashes = pool.submit(file_hashes, folder.source)
        weights = fitted_weights(subject)
        findings = [weights] if isinstance(weights, Fault) else _run(subject, weights, cache, ask, report)
        report.files = hashes.result()
    faults = [finding for finding in findings if isinstance(finding, Fault)]
    report.checks = [Check(name=fault.module, status="failed", detail=fault.cause) for fault in faults]
    report.checks += [finding for finding in findings if isinstance(finding, Check)]
    report.checks += [COPY_WARNING] if report.source_is_copy else []
    report.warnings = [check.detail for check in report.checks if check.status == "warning"]
    report.conversion.passed = not faults
    if faults:
        module, kind, cause = faults[0]
        report.first_divergence = Divergence(
            layer=subject.layout.layer_of(module), module=module, cause=cause, kind=kind
        )
    return conclude(report)


def _run(
    subject: ModelPair,
    weights: dict[str, Parameter],
    cache: ReferenceCache,
    ask: ProbeOptions,
    report: Report,
) -> list[Check | Fault]:
    if report.settings.kv_bits is not None and not subject.predicts_tokens:
        raise InputError("This model has no KV cache. Leave out --kv-bits.")
    trial = prepare(subject, cache, ask)
    matches = audit(subject, weights)
    worst = max(matches.values())
    measured = Measurements(subject, trial)
    try:
        if worst != Match.EXACT:
            measured.run_twin()
        measured.run_folder(weights, is_exact=worst == Match.EXACT)
    except RUN_ERRORS as raised:
        return [run_fault(subject, trial.exact[0], raised)]

    findings = check_arithmetic(subject, trial, measured.twin_gaps)
    if fault := metadata_fault(subject.folder.config, weights):
        findings.append(fault)
    gaps = measured.twin_gaps
    changed = worst == Match.CHANGED or is_calibrated(weights, matches)
    report.conversion.weights = "calibrated" if changed else "exact" if worst == Match.EXACT else "rounded"
    probes = [probe for probe in trial.exact if probe is trial.exact[0] or probe.kind == "image"]
    if worst == Match.CHANGED and (fault := Changes(subject, weights, matches).first_fault(probes)):
        findings.append(fault)
        report.conversion.weights, gaps = "wrong", measured.folder_gaps
    error = max(found.absolute for found in gaps.values())
    report.conversion.max_abs_error = error if math.isfinite(error) else None
    if not any(isinstance(finding, Fault) for finding in findings):
        exact = {probe: trial.wanted[probe] for probe in trial.exact}
        stock = check_stock(subject, exact, trial.expected, measured.outputs)
        findings += [*([stock] if isinstance(stock, Fault) else stock), *measured.findings]
    findings += trial.checks
    findings += check_companions(subject, trial.tokenizer, trust_remote_code=ask.trust_remote_code)

    scored = [measured.scores[probe] for probe in (*trial.windows, *trial.exact) if probe in measured.scores]
    loss = summarize(scored, report.settings.max_kl)
    if scored and not loss and not any(isinstance(finding, Fault) for finding in findings):
        findings.append(Fault("lm_head", "nan", "The logits hold NaN or infinity on part of the text."))
    if any(stored.width for stored in weights.values()):
        report.quantization = loss
    else:
        report.rounding = loss
    report.greedy, report.layers = measured.greedy, measured.layers()
    if shares := [layer.experts_changed for layer in report.layers if layer.experts_changed is not None]:
        report.experts_changed = sum(shares) / len(shares)
    report.widths = _widths(subject, weights)
    report.bits_per_weight = (
        8 * sum(s.nbytes for s in weights.values()) / sum(math.prod(s.shape) for s in weights.values())
    )
    if report.settings.kv_bits is not None and not any(isinstance(finding, Fault) for finding in findings):
        windows = [window.ids.tolist() for window in trial.windows]
        report.kv = kv_loss(subject.folder, windows, report.settings.kv_bits)
    return findings


def _widths(subject: ModelPair, weights: dict[str, Parameter]) -> list[ModuleWidth]:
    measured = subject.folder.json(SENSITIVITY).get("modules")
    widths = []
    for name, stored in weights.items():
        if len(stored.shape) > 1 and name.endswith(".weight"):
            entry = measured.get(module_of(name)) if isinstance(measured, dict) else None
            entry = entry if isinstance(entry, dict) else {}
            widths.append(
                ModuleWidth(
                    module=module_of(name),
                    layer=subject.layout.layer_of(name),
                    width=str(stored.width or stored.parts[0].dtype.name),
                    bits=8 * stored.nbytes / max(1, math.prod(stored.shape)),
                    bytes=stored.nbytes,
                    **{
                        key: entry[key]
                        for key in ("kl", "kl_at_4_bits")
                        if isinstance(entry.get(key), int | float)
                    },
                )
            )
    return widths
