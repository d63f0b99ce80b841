"""Open a source as a config and lazy tensors."""

import hashlib
import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from mlx_assay.checkpoint.safetensors import read_header
from mlx_assay.checkpoint.source import Source, open_source
from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.checkpoint.text import Config, read_json
from mlx_assay.errors import InputError

CONFIG = "config.json"
SINGLE_SHARD = "model.safetensors"
INDEX = "model.safetensors.index.json"

# In lower case. `*.py` is a tokenizer's or processor's remote code, which is copied and never run.
_COMPANIONS = (
    *("tokenizer*", "*.model", "*.tiktoken", "vocab*.json", "vocab*.txt", "merges.txt", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template*", "additional_chat_templates/*"),
    *("generation_config.json", "*processor_config.json", "*.py"),
    *("licen[cs]e*", "notice*", "use_policy*", "copying*"),
)


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    config: Config
    tensors: dict[str, LazyTensor]
    shard_of: dict[str, str]
    """The file that holds each tensor."""
    is_mlx: bool
    """Whether the tensors are in MLX's layout already."""

    @property
    def companions(self) -> list[str]:
        """The files that travel with a model: tokenizer, templates, processor settings and licence."""
        return [
            name
            for name in self.source.files
            if any(
                fnmatchcase(name.lower(), pattern) and name.count("/") == pattern.count("/")
                for pattern in _COMPANIONS
            )
        ]

    def folder(self) -> Path:
        """A local folder with the config and the companions, for tokenizers. It may lack the weights."""
        for name in self.companions:
            self.source.path(name)
        return self.source.path(CONFIG).parent

    def json(self, name: str) -> Config:
        """A JSON companion, or nothing if the source lacks it."""
        return read_json(self.source.path(name)) if name in self.source.files else {}

    def fingerprint(self) -> str:
        """A hash that changes with any file that conversion reads. It reads none of them."""
        names = sorted({CONFIG, *self.companions, *self.shard_of.values()})
        versions = [self.source.id, *((name, self.source.version(name)) for name in names)]
        return hashlib.sha256(json.dumps(versions).encode()).hexdigest()


def open_checkpoint(source: str | Path, revision: str | None = None) -> Checkpoint:
    """Read the config and the weight headers of a folder or a Hub id."""
    files = open_source(source, revision)
    if CONFIG not in files.files:
        raise InputError(f"{source} has no {CONFIG}. Give a Hugging Face model's folder or Hub id.")
    config = read_json(files.path(CONFIG))
    tensors: dict[str, LazyTensor] = {}
    shard_of: dict[str, str] = {}
    is_mlx = False
    for shard in _shard_names(files):
        held, metadata = read_header(files, shard)
        tensors.update(held)
        shard_of.update(dict.fromkeys(held, shard))
        is_mlx |= metadata.get("format") == "mlx"
    return Checkpoint(files, config, tensors, shard_of, is_mlx)


def _shard_names(source: Source) -> list[str]:
    """The weight files, chosen as transformers chooses: a single file wins over an index."""
    if SINGLE_SHARD in source.files:
        return [SINGLE_SHARD]
    if INDEX not in source.files:
        raise InputError(f"{source.id} has neither {SINGLE_SHARD} nor {INDEX}. Download its weights.")
    weight_map = read_json(source.path(INDEX)).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise InputError(f"{INDEX} has no valid weight_map. Download it again.")
    shards = sorted(set(weight_map.values()))
    for shard in shards:
        if shard not in source.files:
            raise InputError(f"{INDEX} lists {shard}, which {source.id} does not hold. Download it again.")
    return shards
