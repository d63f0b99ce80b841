"""Verify a model as several machines hold it.

Rank 0 compares the model with PyTorch, a layer at a time. Then the ranks run it together, and must have
the same bytes and give the same logits.
"""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.source import FolderSource
from mlx_assay.distributed.parts import joined, split_parts
from mlx_assay.distributed.ranks import Ranks, launched
from mlx_assay.distributed.share import agreed_checkpoint, load_share
from mlx_assay.models.cpu_layers import tune_for_device
from mlx_assay.models.expand import expand_to_float32
from mlx_assay.verify.distance import gap
from mlx_assay.verify.examine import examine
from mlx_assay.verify.expected import reference_cache
from mlx_assay.verify.fit import fitted_weights
from mlx_assay.verify.kv_loss import KVLoss, kv_loss
from mlx_assay.verify.probes import Probe
from mlx_assay.verify.report import Check, Report, file_hashes
from mlx_assay.verify.run import (
    as_path,
    checked_settings,
    destination_for,
    open_folder,
    subject_of,
    write_report,
)
from mlx_assay.verify.runner import Outputs
from mlx_assay.verify.subject import Subject
from mlx_assay.verify.trial import Ask, prepare
from mlx_assay.verify.verdict import conclude


class _Together(NamedTuple):
    outputs: list[Outputs]
    hashes: list[dict[str, str]]
    """Of each rank's files."""
    kv: KVLoss | None


def verify_across(folder: str | Path, parallel: str, **flags: Any) -> Report:
    """`verify`, with the command's flags, under `mlx.launch` or for parts. Every rank gets the report."""
    with launched("verify") as ranks:
        own = agreed_checkpoint(folder, ranks, parallel) if ranks.size > 1 else None
        if ranks.leads:
            report = _lead(folder, own, ranks, parallel, **flags)
            ranks.from_leader({"report": report.model_dump_json()})
            return report
        assert own is not None
        while "report" not in (task := ranks.from_leader(None)):
            probes = [Probe.of("shared", ids, keep) for ids, keep in task.pop("probes")]
            _run_together(own, ranks, parallel, probes, **task)
        return Report.model_validate_json(task["report"])


def _lead(folder: str | Path, own: Checkpoint | None, ranks: Ranks, parallel: str, **flags: Any) -> Report:
    text, image, long, stream = (flags[name] for name in ("text", "image", "long", "stream"))
    settings = checked_settings(flags["max_kl"], flags["kv_bits"], text, image, long)
    ask = Ask(as_path(text), as_path(image), long, stream, flags["trust_remote_code"])
    parts = split_parts(folder)
    with joined(parts) if parts else nullcontext(folder) as whole:
        checkpoint = open_folder(whole)
        destination = destination_for(checkpoint, flags["output"] or (folder if parts else None))
        with (
            subject_of(checkpoint, flags["source"], flags["revision"], stream=stream) as subject,
            reference_cache() as cache,
        ):
            # Measuring a cache takes the whole model at once, so the ranks do that.
            report = examine(
                subject, cache, ask, settings.model_copy(update={"kv_bits": None} if own else {})
            )
            report.settings = settings
            trial = prepare(subject, cache, ask) if own and report.conversion.passed else None
        if parts:
            report.files = {
                f"{part.name}/{name}": digest
                for part in parts
                for name, digest in file_hashes(FolderSource(part)).items()
            }
        if own and trial:
            probes = [probe for probe in trial.exact if probe is trial.exact[0] or probe.kind == "image"]
            alone = _run_alone(subject, probes)
            task = {"windows": [window.ids.tolist() for window in trial.windows], "kv_bits": settings.kv_bits}
            ranks.from_leader(task | {"probes": [(probe.ids.tolist(), probe.keep) for probe in probes]})
            together = _run_together(own, ranks, parallel, probes, **task)
            prefixes = [f"{part.name}/" for part in parts] or [""] * ranks.size
            check = _changed_copy(report, together.hashes, prefixes) or _compared(
                probes, together, alone, parallel
            )
            report.checks.append(check)
            report.kv, report.passed = together.kv, False
            report = (
                report.model_copy(update={"verdict": check.detail})
                if check.status == "failed"
                else conclude(report)
            )
    write_report(report, destination)
    return report


def _run_alone(subject: Subject, probes: list[Probe]) -> list[Outputs]:
    weights = fitted_weights(subject)
    assert isinstance(weights, dict)
    runner = subject.runner(lambda name: weights[name].array())
    return runner.run([partial(runner.forward, probe) for probe in probes])


def _run_together(
    own: Checkpoint, ranks: Ranks, parallel: str, probes: list[Probe], windows: Any, kv_bits: Any
) -> _Together:
    model = _computing_in_float32(load_share(own.source.id, ranks, parallel))
    outputs = []
    for probe in probes:
        inputs = {name: mx.array(value) for name, value in probe.inputs.items()}
        logits = model(inputs.pop("input_ids"), **inputs)
        outputs.append({"logits": np.asarray(logits[0, -probe.keep :])})
    kv = None if kv_bits is None else kv_loss(own, windows, kv_bits, model)
    if kv:
        kv.bytes, kv.float_bytes = map(sum, zip(*ranks.gather([kv.bytes, kv.float_bytes]), strict=True))
    return _Together(outputs, ranks.gather(file_hashes(own.source)), kv)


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
