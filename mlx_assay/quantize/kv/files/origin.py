"""What a prompt cache says of its making, so that another model's, or a damaged one, is refused."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import pydantic

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.arrays import to_numpy
from mlx_assay.checkpoint.config import text_section
from mlx_assay.quantize.kv.files.tidy import arrays_of, leaves

KEY = "mlx_assay"
FORMAT = 1
_SAMPLE = 1024


class CacheOrigin(pydantic.BaseModel):
    format: int = FORMAT
    weights: str
    """The model's fingerprint."""
    ids: list[pydantic.NonNegativeInt] | None = None
    raw: bool = False
    """Whether the prompt had no chat template."""
    tokens: int | None = None
    sha256: str = ""
    """Of the tensors at that many tokens. Another tool may add tokens and keep this entry."""


def fingerprint(checkpoint: Checkpoint) -> str:
    """From RoPE and a sample of every tensor: a copy matches, and a fine-tune does not."""
    config = text_section(checkpoint.config)
    rope = {key: value for key, value in config.items() if key.startswith("rope_")}
    digest = hashlib.sha256(json.dumps(rope, sort_keys=True).encode())
    for name, tensor in sorted(checkpoint.tensors.items()):
        digest.update(f"{name}{tensor.shape}".encode())
        middle = tensor.size // 2
        digest.update(tensor.read_flat(middle, min(middle + _SAMPLE, tensor.size)).tobytes())
    return digest.hexdigest()


def checksum(caches: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for cache in leaves(caches):
        for array in arrays_of(cache):
            digest.update(f"{array.shape}{array.dtype}".encode())
            digest.update(to_numpy(array).tobytes() if array.size else b"")
    return digest.hexdigest()
