"""Open a source as a config and lazy tensors."""

import codecs
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from mlx_assay.checkpoint.companions import companion_names, has_harmful_bom, is_vocabulary, notes_on_twins
from mlx_assay.checkpoint.config import check_sizes
from mlx_assay.checkpoint.formats.shards import read_shards, refuse_other_formats
from mlx_assay.checkpoint.locate import open_source
from mlx_assay.checkpoint.quantized import Packed, decode, has_mlx_codes
from mlx_assay.checkpoint.source import DRAFT_WEIGHTS, Source, is_draft_file
from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.checkpoint.text import Config, json_sha256, read_json, write_json
from mlx_assay.errors import InputError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    config: Config
    tensors: dict[str, LazyTensor]
    """Floats where the source is GPTQ, AWQ, FP8 or the like. An MLX folder's are as it stores them."""
    shard_of: dict[str, str]
    """The file that holds each tensor, and each stored part of a decoded one."""
    is_mlx: bool
    """Whether the tensors are in MLX's layout already."""
    packed: Mapping[str, Packed] = field(default_factory=dict)
    """The decoded tensors that MLX can store with the source's own codes."""
    notes: tuple[str, ...] = ()
    decoded_from: str | None = None
    """The quantization, such as gptq, that the files have and `tensors` no longer do."""
    stored_as: Mapping[str, str] = field(default_factory=dict)
    """The name in the files of each tensor that was renamed."""
    mended_config: Config | None = None
    """What transformers is given in place of a config.json that it rejects."""
    declared: Config | None = None
    """config.json's own `model_type` and `auto_map`, if `--model-type` took their place."""

    def noting(self, note: str) -> "Checkpoint":
        return replace(self, notes=(*self.notes, note))

    def renamed(self, rename: Callable[[str], str | None]) -> "Checkpoint":
        """The same tensors under new names. Those that get None are left out."""
        names: dict[str, str] = {}
        for old in self.tensors:
            if (new := rename(old)) is not None and names.setdefault(new, old) != old:
                raise InputError(f"The checkpoint holds both {names[new]} and {old}. Keep one of the two.")
        return replace(
            self,
            tensors={new: self.tensors[old] for new, old in names.items()},
            shard_of=self.shard_of
            | {new: self.shard_of[old] for new, old in names.items() if old in self.shard_of},
            packed={new: self.packed[old] for new, old in names.items() if old in self.packed},
            stored_as={
                new: stored for new, old in names.items() if (stored := self.stored_as.get(old, old)) != new
            },
        )

    @property
    def companions(self) -> list[str]:
        """The files that travel with a model: tokenizer, templates, processor settings and licence."""
        return companion_names(self.source)

    @property
    def has_tokenizer(self) -> bool:
        return any(name.startswith("tokenizer") or is_vocabulary(name) for name in self.companions)

    def folder(self) -> Path:
        """A local folder with the config and the companions, for tokenizers. It may lack the weights."""
        marked = [name for name in (CONFIG, *self.companions) if has_harmful_bom(self.source, name)]
        own = self.source.path(CONFIG).parent
        # transformers would read macOS's `._x.jinja` as a template.
        is_clean = not marked and not any(own.glob("additional_chat_templates/.*.jinja"))
        is_whole = all(self.source.path(name) == own / name for name in self.companions)
        return own if is_clean and is_whole and not self.mended_config else Path(self._clean_copy.name)

    @cached_property
    def _clean_copy(self) -> tempfile.TemporaryDirectory[str]:
        copy = tempfile.TemporaryDirectory(prefix="mlx-assay-")
        for name in (CONFIG, *self.companions):
            target = Path(copy.name, name)
            target.parent.mkdir(exist_ok=True)
            target.write_bytes(self.source.path(name).read_bytes().removeprefix(codecs.BOM_UTF8))
        if self.mended_config:
            write_json(Path(copy.name, CONFIG), self.mended_config)
        return copy

    def json(self, name: str) -> Config:
        """A JSON companion, or nothing if the source lacks it."""
        return read_json(self.source.path(name)) if name in self.source.files else {}

    def download(self) -> None:
        """Fetch every file that conversion reads."""
        for name in sorted({*self.companions, *self.shard_of.values()}):
            self.source.path(name)

    def fingerprint(self) -> str:
        """A hash that changes with any file that conversion reads. It reads none of them."""
        drafts = (name for name in self.source.files if is_draft_file(name) or name == DRAFT_WEIGHTS)
        names = sorted({CONFIG, *self.companions, *self.shard_of.values(), *drafts})
        versions = [self.source.id, *((name, self.source.version(name)) for name in names)]
        return json_sha256(versions)


def open_checkpoint(source: str | Path | Source, revision: str | None = None) -> Checkpoint:
    """Read the config and the weight headers of a folder or a Hub id. Any adapter in it is left aside."""
    if isinstance(source, str | Path):
        source = open_source(source, revision)
    if CONFIG not in source.files:
        refuse_other_formats(source)
        raise InputError(f"{source.id} has no {CONFIG}. Give a Hugging Face model's folder or Hub id.")
    config = read_json(source.path(CONFIG))
    check_sizes(config)
    tensors, shard_of, is_mlx = read_shards(source)
    if is_mlx or has_mlx_codes(tensors):
        return Checkpoint(source, config, tensors, shard_of, is_mlx=True, notes=notes_on_twins(source))
    decoded = decode(source, config, tensors)
    # In a folder that is verified, MLX's own key over float tensors is a fault, and must stay in view.
    if not decoded.method and "quantization" in config:
        decoded = decoded._replace(config=config)
    shard_of |= {name: shard_of[codes] for name, codes in decoded.codes_of.items()}
    return Checkpoint(
        source,
        decoded.config,
        decoded.tensors,
        shard_of,
        is_mlx=False,
        packed=decoded.packed,
        notes=(*decoded.notes, *notes_on_twins(source)),
        decoded_from=decoded.method,
    )
