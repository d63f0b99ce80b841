"""Verify a model as several machines hold it.

Rank 0 compares the model with PyTorch, a layer at a time. Then the ranks run it together, and must have
the same bytes and give the same logits.
"""

from collections.abc import Iterator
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
from mlx_assay.errors import InputError
from mlx_assay.models.cpu_layers import expand_to_float32, tune_for_device
from mlx_assay.quantize.kv.profile.loss import KVLoss, kv_loss
from mlx_assay.reference.cache import reference_cache
from mlx_assay.tasks.probes import Probe
from mlx_assay.tasks.task import task_named
from mlx_assay.verify.api import as_path, checked_settings, destination_for, open_folder, paired, verify_into
from mlx_assay.verify.checks.table import CHECKS, Check
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding, failed
from mlx_assay.verify.harness.probes import ProbeOptions
from mlx_assay.verify.harness.streamed import Outputs
from mlx_assay.verify.harness.tolerance import gap
from mlx_assay.verify.report.schema import Report, file_hashes
from mlx_assay.verify.verdict import RANKS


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
    settings = checked_settings(flags["max_kl"], flags["kv_bits"], text, image, long, flags["behaviour"])
    options = ProbeOptions(
        as_path(text),
        as_path(image),
        long,
        stream,
        flags["trust_remote_code"],
        audio=as_path(flags.get("audio")),
    )
    parts = split_parts(launch.folder)
    with ExitStack() as stack:
        checkpoint = open_folder(stack.enter_context(joined(parts)) if parts else launch.folder)
        destination = destination_for(checkpoint, flags["output"] or (launch.folder if parts else None))
        pair = stack.enter_context(paired(checkpoint, flags["source"], flags["revision"], stream=stream))
        if task := pair.source.family.task:
            raise InputError(
                f"This is {task_named(task).kind}, which ranks cannot share. Verify it on one machine."
            )
        context = Context(pair, stack.enter_context(reference_cache()), options, settings)
        if parts:
            hashes = {part.name: file_hashes(FolderSource(part)) for part in parts}
            context.files = {f"{part}/{name}": hashes[part][name] for part in hashes for name in hashes[part]}
        checks = list(CHECKS)
        if launch.ranks.size > 1:
            before_kv = [check.name for check in checks].index("kv")
            checks.insert(before_kv, Check("ranks", partial(_check_ranks, launch), "no fault"))
        return verify_into(destination, context, checks)


def _check_ranks(launch: _Launch, context: Context) -> Iterator[Finding]:
    """Do the ranks hold the verified bytes, and give the logits that one process gives?"""
    probes, kv_bits = context.probes.brief, context.settings.kv_bits
    windows = [window.ids.tolist() for window in context.probes.windows]
    ids = [(probe.ids.tolist(), probe.keep) for probe in probes]
    launch.ranks.from_leader({"probes": ids, "windows": windows, "kv_bits": kv_bits})
    together = launch.run(probes, windows, kv_bits)
    # Measuring a KV cache takes the whole model at once, so the `kv` check judges the ranks' figure.
    context.kv_loss = together.kv
    prefixes = [f"{part.name}/" for part in split_parts(launch.folder)] or [""] * launch.ranks.size
    alone = [context.measurements.outputs[probe] for probe in probes]
    yield _changed_copy(context.files, together.hashes, prefixes) or _compared(
        probes, together, alone, launch.parallel
    )


def _computing_in_float32(model: nn.Module) -> nn.Module:
    """Float32 embeddings promote all that follows, so the layers' weights take no more memory on a GPU."""
    for module in model.modules():
        for name in module.keys() & {"embed_tokens", "vision_embed_tokens"}:
            module[name] = expand_to_float32(module[name])
    return tune_for_device(model)


def _changed_copy(
    verified: dict[str, str], hashes: list[dict[str, str]], prefixes: list[str]
) -> Finding | None:
    for rank, (theirs, prefix) in enumerate(zip(hashes, prefixes, strict=True)):
        for name, digest in theirs.items():
            if verified.get(prefix + name, digest) != digest:
                detail = (
                    f"Rank {rank}'s {prefix}{name} differs from the one that was verified. Copy it again."
                )
                return failed("ranks", RANKS, detail)
    return None


def _compared(probes: list[Probe], together: _Together, alone: list[Outputs], parallel: str) -> Finding:
    worst = max(map(gap, probes, together.outputs, alone), key=lambda found: found.excess)
    ranks = f"{len(together.hashes)} ranks in {parallel} parallel"
    if worst.agrees:
        detail = f"{ranks} give one process's logits within {worst.absolute:.1g}."
        return Finding("passed", "ranks", detail, RANKS, worst.absolute)
    detail = f"The model is right, but {ranks} depart from one process's logits by {worst.absolute:.2g}."
    return failed("ranks", RANKS, detail)
