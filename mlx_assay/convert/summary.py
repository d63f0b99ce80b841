"""A Plan as `inspect` shows it."""

import re
from typing import Any

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.config import text_section
from mlx_assay.convert.job import Job
from mlx_assay.convert.shards import lay_out

CONTEXT_TOKENS = 4096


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
