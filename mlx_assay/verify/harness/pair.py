"""A folder beside its source, and the MLX models that can be built from the two."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Checkpoint, Config, LazyTensor
from mlx_assay.checkpoint.config import CONTEXT_LIMIT, context_length, is_length
from mlx_assay.checkpoint.formats.sentence import with_task_of
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.text import read_text
from mlx_assay.convert.options import WHOLE_CONTEXT, Options
from mlx_assay.convert.record import RECORD, Record, read_record
from mlx_assay.convert.sources import SourceModel, float_source, map_checkpoint
from mlx_assay.errors import InputError
from mlx_assay.models.assembly import with_head_settled
from mlx_assay.models.family import Role
from mlx_assay.models.mapping import MappedTensor, in_basis, map_tensors
from mlx_assay.models.registry import family_for
from mlx_assay.models.repairs import Takes
from mlx_assay.tasks.task import stock_runtime
from mlx_assay.transforms import Transform
from mlx_assay.transforms.basis import BASIS, CHANGED_BASIS, Basis, basis_of
from mlx_assay.upstream.source_text import transformers_defaults
from mlx_assay.verify.harness.definition import DefinitionError, in_definition
from mlx_assay.verify.harness.parameters import Parameter, as_parameter
from mlx_assay.verify.harness.streamed import Layout, Read, StreamedModel
from mlx_assay.verify.report.schema import REPORT

Build = Callable[[Config], nn.Module]


@dataclass(frozen=True)
class ModelPair:
    folder: Checkpoint
    source: SourceModel
    """In float32, with any adapter merged and the folder's transforms replayed, under MLX's names."""
    files: Source
    """The source as it is stored."""
    basis: Basis = ()
    """From the source's basis to the folder's. The twin runs in it, so a wrong one fails against PyTorch."""

    def role(self, path: str) -> Role:
        return self.source.family.role(path)

    @cached_property
    def layout(self) -> Layout:
        """The blocks and parameters of the model that the source's config describes."""
        return Layout(self.source.model, self.role)

    @property
    def predicts_tokens(self) -> bool:
        """False for an encoder such as CLIP."""
        return not hasattr(self.source.model, "outputs")

    @property
    def is_text_only(self) -> bool:
        """Whether the folder holds only the decoder of a vision model, as mlx-lm converts it."""
        has_tower = any(self.role(name) == "tower" for name in self.folder.tensors)
        is_vision_model = self.source.family.runtime == "mlx-vlm" and bool(self.source.family.image_inputs)
        return is_vision_model and not has_tower and not family_for(self.folder.config).image_inputs

    @cached_property
    def runtime(self) -> str | None:
        """The folder's stock runtime. A language model may be written as another family than its source's."""
        if self.source.family.runtime:
            # A config that names no family is a fault, which the checks report.
            with suppress(InputError):
                return stock_runtime(family_for(self.folder.config))
        return stock_runtime(self.source.family)

    @property
    def weight_count(self) -> int:
        return sum(math.prod(shape) for shape in self.layout.shapes.values())

    def mapped(
        self, config: Config, tensors: Mapping[str, LazyTensor] | None = None
    ) -> tuple[nn.Module, dict[str, MappedTensor]]:
        """The model that `load_model` would run for this config, and the tensors under its names.

        `tensors` are the folder's by default. Raises DefinitionError if the definition refuses either.
        """
        tensors = self.folder.tensors if tensors is None else tensors
        config = with_head_settled(config, tensors)
        with in_definition():
            model = family_for(config).build(config)
        try:
            # Mapping may change the model too: Gemma 3 and others tie their head only then.
            return model, map_tensors(tensors, model)
        except InputError as error:
            raise DefinitionError(str(error).rstrip(".")) from error

    def original(self, name: str) -> Parameter | None:
        """The source's value of a parameter. A head of its own is right if it equals a tied embedding."""
        weights = self.source.weights
        if name not in weights and name.endswith("lm_head.weight"):
            name = self.embedding or name
        return as_parameter(weights[name]) if name in weights else None

    @cached_property
    def embedding(self) -> str | None:
        names = [name for name in self.source.weights if self.role(name.rpartition(".")[0]) == "embedding"]
        return max(names, key=lambda name: self.source.weights[name].size, default=None)

    def read_original(self, name: str) -> mx.array:
        if (original := self.original(name)) is None:
            raise DefinitionError(f"It needs {name}, which the source lacks")
        return original.array()

    def runner(self, read: Read) -> StreamedModel:
        """The folder's model, with the weights that `read` gives."""
        return StreamedModel(self.mapped(self.folder.config)[0], read, self.role)

    def twin(self, config: Config | None = None, build: Build | None = None) -> StreamedModel:
        """The folder's model with the source's weights, so that none of its error comes from rounding.

        `config` replaces the folder's config, and `build` the definition.
        """
        config = config or self.folder.config
        if build is None:
            return StreamedModel(self.mapped(config)[0], self.read_original, self.role)
        with in_definition():
            model = build(config)
        return StreamedModel(model, self.read_original, self.role)

    def control(self) -> StreamedModel:
        """The MLX model with the source's config and weights. What fails here is not the folder's fault."""
        model, _ = self.mapped(self.source.config, self.source.checkpoint.tensors)
        return StreamedModel(model, self.read_original, self.role)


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


def open_pair(folder: Checkpoint, source: Source) -> ModelPair:
    record = _record(folder)
    recorded = {key: value for key, value in (record.options if record else {}).items() if type(value) is str}
    # In float32, decoding a quantized source and merging an adapter round nothing away.
    options = Options(dtype="float32", adapter=recorded.get("adapter"), model_type=recorded.get("model_type"))
    checkpoint = float_source(source, None, options)
    folder = with_task_of(folder, checkpoint.config)
    model = map_checkpoint(checkpoint, *_as_converted(folder, record, checkpoint, options))
    basis = basis_of(folder.source)[len(basis_of(checkpoint.source)) :]
    if not basis and record and any(each.get("id") == CHANGED_BASIS.id for each in record.transforms):
        raise InputError(
            f"{folder.source.id} has lost its {BASIS}. Put that back, or convert the model again."
        )
    return ModelPair(folder, model._replace(weights=in_basis(model.weights, basis)), source, basis)


def _as_converted(
    folder: Checkpoint, record: Record | None, source: Checkpoint, options: Options
) -> tuple[Options, Takes]:
    """The folder's context, and which repairs it has. Without a record, its config tells.

    Only their names are taken from a record. Their values are derived again, so that a record cannot make
    a fault right.
    """
    if record:
        context, cap = record.options.get("context"), record.options.get("cap_context") is True
        recorded = [transform.get("id") for transform in record.transforms]
    else:
        context, cap = folder.config.get(CONTEXT_LIMIT), False
    if context != WHOLE_CONTEXT and not (is_length(context) and context <= _most(source)):
        context = None

    def takes(transform: Transform) -> bool:
        return transform.id in recorded if record else transform.shows_in(folder.config)

    return replace(options, context=context, cap_context=cap), takes


def _most(source: Checkpoint) -> int:
    """A source may leave its context to transformers' default."""
    return context_length(transformers_defaults(str(source.config.get("model_type"))) | source.config)


def _record(folder: Checkpoint) -> Record | None:
    return read_record(folder.source.path(RECORD).parent) if RECORD in folder.source.files else None
