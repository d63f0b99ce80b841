"""A planned conversion that is not written yet, and the summary of it that `inspect` prints."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import mlx.nn as nn

from mlx_assay import __version__
from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.config import text_section
from mlx_assay.checkpoint.text import json_sha256, read_text
from mlx_assay.convert.options import Options
from mlx_assay.convert.plan import Plan, lay_out
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.models.family import Family
from mlx_assay.models.mapping import MappedTensor

CONTEXT_TOKENS = 4096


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

    def fingerprint(self) -> str:
        """Equal for two jobs only if they write the same bytes."""
        calibration = self.options.calibration and read_text(Path(self.options.calibration))
        options = asdict(self.options) | {"calibration": calibration, "max_size": self.options.max_bytes}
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
    cache_bytes = _cache_values_per_token(plan.config) * (4 if plan.config["dtype"] == "float32" else 2)
    return {
        "source": {"id": job.checkpoint.source.id, "revision": job.checkpoint.source.revision},
        "model_type": plan.config["model_type"],
        "parameters": plan.parameters,
        "bytes": sum(shard.nbytes for shard in lay_out(plan)),
        "bits_per_weight": plan.bits_per_weight,
        "cache_bytes_per_token": cache_bytes,
        "context_tokens": CONTEXT_TOKENS,
        "memory_bytes": plan.nbytes + cache_bytes * CONTEXT_TOKENS,
        "modules": list(modules.values()),
        "notes": list(plan.notes),
    }


def _cache_values_per_token(config: Config) -> int:
    """An upper bound where some layers are recurrent or have a window, and 0 with no attention at all."""
    text = text_section(config)

    def size(*keys: str) -> int:
        return next((text[key] for key in keys if isinstance(text.get(key), int)), 0)

    layers, heads = (
        size("num_hidden_layers", "n_layer", "n_layers"),
        size("num_attention_heads", "n_head", "n_heads"),
    )
    if latent := size("kv_lora_rank"):
        return layers * (latent + size("qk_rope_head_dim"))
    head_size = size("head_dim") or size("hidden_size", "n_embd", "d_model") // max(heads, 1)
    return 2 * layers * (size("num_key_value_heads") or heads) * head_size


def require_text_model(job: Job) -> None:
    if job.family.runtime is None:
        raise InputError("Calibration and budgets need a model that predicts text. Use --bits alone.")
