"""What ranks compare to know that each has the same model, wherever it keeps it."""

import hashlib
import json
from pathlib import Path

from mlx_assay.checkpoint import Checkpoint, Config

_SAMPLES, _SAMPLE_BYTES = 64, 1024


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def config_hash(config: Config) -> str:
    return short_hash(json.dumps(config, sort_keys=True).encode())


def checkpoint_facts(checkpoint: Checkpoint) -> dict[str, str]:
    """A fine-tune has its base's config and shapes, so local weights are sampled as well."""
    source, config = checkpoint.source, checkpoint.config
    facts = {
        "the model's type": str(config.get("model_type")),
        "the dtype": " and ".join(sorted({tensor.dtype.name for tensor in checkpoint.tensors.values()})),
        "config.json": config_hash(config),
    }
    if source.revision:
        return facts | {"the weights": f"{source.id}@{source.revision}"}
    samples = (_sample(source.path(name)) for name in sorted(set(checkpoint.shard_of.values())))
    return facts | {"the weights": short_hash(b"".join(samples))}


def _sample(path: Path) -> bytes:
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for index in range(_SAMPLES):
            file.seek(size * index // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
