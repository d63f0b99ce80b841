"""A planned conversion that is not written yet, and the summary of it that `inspect` prints."""

import re
from dataclasses import asdict, dataclass
from typing import Any

import mlx.nn as nn

from mlx_assay import __version__
from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.config import context_length
from mlx_assay.checkpoint.text import json_sha256, read_text
from mlx_assay.convert.options import WHOLE_CONTEXT, Options
from mlx_assay.convert.plan import Plan, file_bytes
from mlx_assay.convert.record import file_sha256
from mlx_assay.disk import user_path
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.models.family import Family
from mlx_assay.models.mapping import MappedTensor
from mlx_assay.runtimes.memory import GIB, MACS, USUAL_CONTEXT, footprint


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint
    family: Family
    model: nn.Module
    """The MLX model's structure. Its weights are never evaluated."""
    weights: dict[str, MappedTensor]
    options: Options
    plan: Plan
    update_kept: float | None = None
    """The share of a merged adapter's update that the plan keeps."""

    @property
    def planned_context(self) -> int:
        """The length at which the memory is counted."""
        if self.options.context == WHOLE_CONTEXT:
            return context_length(self.plan.config)
        return int(self.options.context or USUAL_CONTEXT)

    def calibration_content(self) -> str | None:
        """The user's text or, for Whisper, the hash of their recording."""
        if not self.options.calibration:
            return None
        path = user_path(self.options.calibration)
        return file_sha256(path) if self.family.task == "speech" and path.is_file() else read_text(path)

    def fingerprint(self) -> str:
        """Equal for two jobs only if they write the same bytes."""
        options = asdict(self.options) | {
            "calibration": self.calibration_content(),
            "max_size": self.options.max_bytes,
        }
        facts = [__version__, self.checkpoint.fingerprint(), options, self.plan.config]
        if self.update_kept is not None:
            facts.append([tensor.dtype.name for tensor in self.plan.tensors])
        return json_sha256(facts)

    def announce_notes(self) -> None:
        for note in self.plan.notes:
            notice(f"Note: {note}")


def summarize(job: Job) -> dict[str, Any]:
    plan = job.plan
    modules: dict[tuple[str, str], dict[str, Any]] = {}
    for tensor in plan.tensors:
        pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", tensor.name.removesuffix(".weight"))
        width = str(tensor.width or tensor.dtype)
        row = modules.setdefault(
            (pattern, width),
            {"module": pattern, "role": tensor.role, "width": width, "count": 0, "parameters": 0, "bytes": 0},
        )
        row["count"] += 1
        row["parameters"] += tensor.size
        row["bytes"] += tensor.nbytes
    return {
        "source": {"id": job.checkpoint.source.id, "revision": job.checkpoint.source.revision},
        "model_type": plan.config["model_type"],
        "task": job.family.task,
        "parameters": plan.parameters,
        "bytes": file_bytes(plan),
        "bits_per_weight": plan.bits_per_weight,
        **_memory(job),
        "modules": list(modules.values()),
        "notes": list(plan.notes),
    }


def _memory(job: Job) -> dict[str, Any]:
    if (needs := footprint(job.plan.config, job.plan.nbytes)) is None:
        return dict.fromkeys(("cache_bytes_per_token", "context_tokens", "memory_bytes", "macs"))
    tokens = needs.within(job.planned_context)
    longest = {mac: needs.longest_on(mac) for mac in MACS}
    return {
        "cache_bytes_per_token": needs.per_token,
        "context_tokens": tokens,
        "memory_bytes": needs.nbytes(tokens),
        "macs": [
            {"memory_gb": mac // GIB, "fits": most >= tokens, "longest_context": most}
            for mac, most in longest.items()
        ],
    }


def require_text_model(job: Job) -> None:
    if job.family.runtime is None and job.family.task is None:
        raise InputError("Calibration and budgets need a model that predicts text. Use --bits alone.")
