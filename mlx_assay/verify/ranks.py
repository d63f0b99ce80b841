"""Verify a model as several machines hold it.

Rank 0 compares the model with PyTorch, a layer at a time. Then the ranks run it together, and must have
the same bytes and give the same logits.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint.source import FolderSource
from mlx_assay.distributed.parts import joined, open_own, split_parts
from mlx_assay.distributed.ranks import Ranks, launched
from mlx_assay.distributed.share import load_share, require_shareable
from mlx_assay.models.cpu_layers import expand_to_float32, tune_for_device
from mlx_assay.quantize.kv.profile.loss import KVLoss, kv_loss
from mlx_assay.reference.cache import reference_cache
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.api import as_path, checked_settings, destination_for, open_folder, paired, write_report
from mlx_assay.verify.checks.structure import fitted_weights
from mlx_assay.verify.context import ModelPair, ProbeOptions, ProbeSet, prepare
from mlx_assay.verify.examine import examine
from mlx_assay.verify.report.schema import Check, Report, file_hashes
from mlx_assay.verify.runner import Outputs
from mlx_assay.verify.tolerance import gap
from mlx_assay.verify.verdict import conclude


class _Together(NamedTuple):
    outputs: list[Outputs]
    hashes: list[dict[str, str]]
    """Of each rank's files."""
    kv: KVLoss | None


@dataclass(frozen=True)
class _Launch:
    folder: str | Path
    ranks: Ranks
    parallel: str

    def run(self, probes: list[Probe], windows: list[list[int]], kv_bits: int | None) -> _Together:
        """Every rank calls this, with the same ids. Only rank 0's probes need their images."""
        own = open_own(self.folder, self.ranks)
        model = _computing_in_float32(load_share(own, self.ranks, self.parallel))
        outputs = []
        for probe in probes:
            inputs = {name: mx.array(value) for name, value in probe.inputs.items()}
            logits = model(inputs.pop("input_ids"), **inputs)
            outputs.append({"logits": np.asarray(logits[0, -probe.keep :])})
        kv = None if kv_bits is None else kv_loss(own, windows, kv_bits, model)
        if kv:
            sizes = self.ranks.gather([kv.bytes, kv.float_bytes])
            kv.bytes, kv.float_bytes = map(sum, zip(*sizes, strict=True))
        return _Together(outputs, self.ranks.gather(file_hashes(own.source)), kv)


def verify_across(folder: str | Path, parallel: str, **flags: Any) -> Report:
    """`verify`, with the command's flags, under `mlx.launch` or for parts. Every rank gets the report."""
    with launched("verify") as ranks:
        launch = _Launch(folder, ranks, parallel)
        if ranks.size > 1:
            require_shareable(open_own(folder, ranks), ranks, parallel)
        if ranks.leads:
            report = _lead(launch, **flags)
            ranks.from_leader({"report": report.model_dump_json()})
            return report
        while "report" not in (task := ranks.from_leader(None)):
            launch.run([Probe.of("shared", ids, keep) for ids, keep in task.pop("probes")], **task)
        return Report.model_validate_json(task["report"])


def _lead(launch: _Launch, **flags: Any) -> Report:
    text, image, long, stream = (flags[name] for name in ("text", "image", "long", "stream"))
    settings = checked_settings(flags["max_kl"], flags["kv_bits"], text, image, long)
    ask = ProbeOptions(as_path(text), as_path(image), long, stream, flags["trust_remote_code"])
    parts, is_shared = split_parts(launch.folder), launch.ranks.size > 1
    with ExitStack() as stack:
        checkpoint = open_folder(stack.enter_context(joined(parts)) if parts else launch.folder)
        destination = destination_for(checkpoint, flags["output"] or (launch.folder if parts else None))
        subject = stack.enter_context(paired(checkpoint, flags["source"], flags["revision"], stream=stream))
        cache = stack.enter_context(reference_cache())
        # Measuring a cache takes the whole model at once, so the ranks do that.
        report = examine(
            subject, cache, ask, settings.model_copy(update={"kv_bits": None} if is_shared else {})
        )
        report.settings = settings
        if parts:
            hashes = {part.name: file_hashes(FolderSource(part)) for part in parts}
            report.files = {f"{part}/{name}": hashes[part][name] for part in hashes for name in hashes[part]}
        if is_shared and report.conversion.passed:
            _check_ranks(launch, subject, prepare(subject, cache, ask), report)
    write_report(report, destination)
    return report


def _check_ranks(launch: _Launch, subject: ModelPair, trial: ProbeSet, report: Report) -> None:
    probes = [probe for probe in trial.exact if probe is trial.exact[0] or probe.kind == "image"]
    alone = _run_alone(subject, probes)
    windows, kv_bits = [window.ids.tolist() for window in trial.windows], report.settings.kv_bits
    ids = [(probe.ids.tolist(), probe.keep) for probe in probes]
    launch.ranks.from_leader({"probes": ids, "windows": windows, "kv_bits": kv_bits})
    together = launch.run(probes, windows, kv_bits)
    prefixes = [f"{part.name}/" for part in split_parts(launch.folder)] or [""] * launch.ranks.size
    check = _changed_copy(report, together.hashes, prefixes) or _compared(
        probes, together, alone, launch.parallel
    )
    report.checks.append(check)
    report.kv, report.passed, report.verdict = together.kv, False, check.detail
    if check.status == "passed":
        conclude(report).verdict += f" {check.detail}"


def _run_alone(subject: ModelPair, probes: list[Probe]) -> list[Outputs]:
    weights = fitted_weights(subject)
    assert isinstance(weights, dict)
    runner = subject.runner(lambda name: weights[name].array())
    return runner.run([partial(runner.forward, probe) for probe in probes])


def _computing_in_float32(model: nn.Module) -> nn.Module:
    """Float32 embeddings promote all that follows, so the layers' weights take no more memory on a GPU."""
    for module in model.modules():
        for name in module.keys() & {"embed_tokens", "vision_embed_tokens"}:
            module[name] = expand_to_float32(module[name])
    return tune_for_device(model)


def _changed_copy(report: Report, hashes: list[dict[str, str]], prefixes: list[str]) -> Check | None:
    for rank, (theirs, prefix) in enumerate(zip(hashes, prefixes, strict=True)):
        for name, digest in theirs.items():
            if report.files.get(prefix + name, digest) != digest:
                detail = (
                    f"Rank {rank}'s {prefix}{name} differs from the one that was verified. Copy it again."
                )
                return Check(name="ranks", status="failed", detail=detail)
    return None


def _compared(probes: list[Probe], together: _Together, alone: list[Outputs], parallel: str) -> Check:
    worst = max(map(gap, probes, together.outputs, alone), key=lambda found: found.excess)
    ranks = f"{len(together.hashes)} ranks in {parallel} parallel"
    if worst.agrees:
        detail = f"{ranks} give one process's logits within {worst.absolute:.1g}."
        return Check(name="ranks", status="passed", detail=detail)
    detail = f"The model is right, but {ranks} depart from one process's logits by {worst.absolute:.2g}."
    return Check(name="ranks", status="failed", detail=detail)
