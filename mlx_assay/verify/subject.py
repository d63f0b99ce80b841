"""A folder beside the source that it should equal."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.text import read_text
from mlx_assay.convert.options import Options
from mlx_assay.convert.record import RECORD, Record, read_record
from mlx_assay.convert.sources import SourceModel, float_source, map_checkpoint
from mlx_assay.errors import InputError
from mlx_assay.models.decoder_config import CONTEXT_LIMIT
from mlx_assay.models.family import family_for, role_by_name
from mlx_assay.models.load import with_head_settled
from mlx_assay.models.mapping import MappedTensor, map_tensors
from mlx_assay.verify.report import REPORT
from mlx_assay.verify.runner import Layout, Read, Runner
from mlx_assay.verify.stored import Stored, as_stored

Build = Callable[[Config], nn.Module]
# What a model's definition raises on a config that it was not written for.
RUN_ERRORS = (
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    ArithmeticError,
    AssertionError,
    RuntimeError,
)
BUILD_ERRORS = (InputError, *RUN_ERRORS)


@dataclass(frozen=True)
class Subject:
    folder: Checkpoint
    source: SourceModel

    @cached_property
    def layout(self) -> Layout:
        """Of the model that the source's config describes."""
        return Layout(self.source.model)

    @property
    def predicts_tokens(self) -> bool:
        """CLIP does not."""
        return not hasattr(self.source.model, "outputs")

    @property
    def lost_sight(self) -> bool:
        """mlx-lm converts a vision model's decoder alone."""
        has_tower = any(role_by_name(name) == "tower" for name in self.folder.tensors)
        is_vision_model = self.source.family.runtime == "mlx-vlm"
        return is_vision_model and not has_tower and not family_for(self.folder.config).image_inputs

    @property
    def weight_count(self) -> int:
        return sum(math.prod(shape) for shape in self.layout.shapes.values())

    def mapped(self, config: Config) -> tuple[nn.Module, dict[str, MappedTensor]]:
        """The model that `load_model` would run for this config, and the folder's tensors under its names."""
        model = family_for(config).build(with_head_settled(config, self.folder.tensors))
        # Mapping may change the model too: Gemma 3 and others tie their head only then.
        return model, map_tensors(self.folder.tensors, model)

    def build(self, config: Config) -> nn.Module:
        return self.mapped(config)[0]

    def original(self, name: str) -> Stored | None:
        """The source's value of a parameter. A head of its own is right if it equals a tied embedding."""
        weights = self.source.weights
        if name not in weights and name.endswith("lm_head.weight"):
            name = self.embedding or name
        return as_stored(weights[name]) if name in weights else None

    @cached_property
    def embedding(self) -> str | None:
        names = [name for name in self.source.weights if role_by_name(name.rpartition(".")[0]) == "embedding"]
        return max(names, key=lambda name: self.source.weights[name].size, default=None)

    def read_original(self, name: str) -> mx.array:
        if (original := self.original(name)) is None:
            raise KeyError(name)
        return original.array()

    def runner(self, read: Read) -> Runner:
        return Runner(self.build(self.folder.config), read)

    def twin(self, config: Config | None = None, build: Build | None = None) -> Runner:
        """The folder's model with the source's weights: no error in it comes from rounding."""
        return Runner((build or self.build)(config or self.folder.config), self.read_original)


def model_dtype(weights: dict[str, Stored]) -> np.dtype:
    [(dtype, _)] = Counter(stored.dtype for stored in weights.values() if stored.dtype).most_common(1)
    return dtype


def named_source(
    folder: Checkpoint, source: str | Path | None, revision: str | None
) -> tuple[str | Path, str | None]:
    """The source that was asked for, or else the one that the folder names."""
    record = _record(folder)
    if source is not None:
        return source, revision or (record.revision if record and record.source == source else None)
    if record and Path(record.source).is_absolute() and not Path(record.source).is_dir():
        raise InputError(f"The source {record.source} is no longer there. Give its new place with --source.")
    if record and (record.revision or Path(record.source).is_absolute()):
        return record.source, revision or record.revision
    reported = folder.json(REPORT).get("source") if not record else None
    if isinstance(reported, dict) and all(isinstance(reported.get(key), str) for key in ("id", "revision")):
        return reported["id"], revision or reported["revision"]
    card = read_text(folder.source.path("README.md")) if "README.md" in folder.source.files else ""
    if base := re.search(r"^base_model:\s{0,8}(?:- )?['\"]?([\w.-]+/[\w.-]+)['\"]?\s*?$", card, re.MULTILINE):
        return base[1], revision
    raise InputError(f"{folder.source.id} does not name the model that it came from. Add --source.")


def open_subject(folder: Checkpoint, source: Source) -> Subject:
    record = _record(folder)
    adapter = record.options.get("adapter") if record else None
    # In float32, decoding a quantized source and merging an adapter round nothing away.
    options = Options(
        dtype="float32",
        adapter=adapter if isinstance(adapter, str) else None,
        cap_context=CONTEXT_LIMIT in folder.config,
    )
    return Subject(folder, map_checkpoint(float_source(source, None, options), options))


def _record(folder: Checkpoint) -> Record | None:
    return read_record(folder.source.path(RECORD).parent) if RECORD in folder.source.files else None
