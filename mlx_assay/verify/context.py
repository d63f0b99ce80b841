"""What the checks share: the folder beside its source, and the probes with the reference's results."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.config import CONTEXT_LIMIT, context_length, text_section
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.text import read_text
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.convert.options import Options
from mlx_assay.convert.record import RECORD, Record, read_record
from mlx_assay.convert.sources import SourceModel, float_source, map_checkpoint
from mlx_assay.errors import InputError
from mlx_assay.models.assembly import with_head_settled
from mlx_assay.models.family import role_by_name
from mlx_assay.models.mapping import MappedTensor, map_tensors
from mlx_assay.models.registry import family_for
from mlx_assay.reference.cache import Arrays, ReferenceCache
from mlx_assay.tasks import probes
from mlx_assay.tasks.lengths import length_probes
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.expected import Expected, Recording
from mlx_assay.verify.parameters import Parameter, as_parameter
from mlx_assay.verify.report.schema import REPORT, Check
from mlx_assay.verify.runner import Layout, Read, StreamedModel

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

_QUESTION = "Describe the shapes in this picture, and their colours, from left to right."
_CAPTIONS = "a red circle, a blue square and a green triangle\na photo of a cat\nthree shapes\na page of text"
_IMAGE_POSITIONS = 16
_PROMPT_TOKENS = 12
# Each greedy token is a pass through the weights, so a larger model gets fewer.
_GREEDY_WEIGHTS, _MOST_GREEDY = 1_200_000_000, 16


@dataclass(frozen=True)
class ModelPair:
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

    def original(self, name: str) -> Parameter | None:
        """The source's value of a parameter. A head of its own is right if it equals a tied embedding."""
        weights = self.source.weights
        if name not in weights and name.endswith("lm_head.weight"):
            name = self.embedding or name
        return as_parameter(weights[name]) if name in weights else None

    @cached_property
    def embedding(self) -> str | None:
        names = [name for name in self.source.weights if role_by_name(name.rpartition(".")[0]) == "embedding"]
        return max(names, key=lambda name: self.source.weights[name].size, default=None)

    def read_original(self, name: str) -> mx.array:
        if (original := self.original(name)) is None:
            raise KeyError(name)
        return original.array()

    def runner(self, read: Read) -> StreamedModel:
        return StreamedModel(self.build(self.folder.config), read)

    def twin(self, config: Config | None = None, build: Build | None = None) -> StreamedModel:
        """The folder's model with the source's weights: no error in it comes from rounding."""
        return StreamedModel((build or self.build)(config or self.folder.config), self.read_original)


def model_dtype(weights: dict[str, Parameter]) -> np.dtype:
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


def open_pair(folder: Checkpoint, source: Source) -> ModelPair:
    record = _record(folder)
    adapter = record.options.get("adapter") if record else None
    # In float32, decoding a quantized source and merging an adapter round nothing away.
    options = Options(
        dtype="float32",
        adapter=adapter if isinstance(adapter, str) else None,
        cap_context=CONTEXT_LIMIT in folder.config,
    )
    return ModelPair(folder, map_checkpoint(float_source(source, None, options), options))


def _record(folder: Checkpoint) -> Record | None:
    return read_record(folder.source.path(RECORD).parent) if RECORD in folder.source.files else None


@dataclass(frozen=True)
class ProbeOptions:
    """What the user chose."""

    text: Path | None = None
    image: Path | None = None
    long: bool = False
    stream: bool = False
    trust_remote_code: bool = False


@dataclass(frozen=True)
class ProbeSet:
    expected: Expected
    tokenizer: Any
    windows: list[Probe]
    """The text on which the loss is measured."""
    exact: list[Probe]
    """Those on which the arithmetic is checked. Each layer is measured on the first, and an image is last."""
    wanted: dict[Probe, Arrays]
    greedy: list[tuple[Probe, list[int]]]
    """Prompts, each with the reference's continuation."""
    checks: list[Check]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids) if self.tokenizer is not None else "".join(f"[{i}]" for i in ids)


def prepare(subject: ModelPair, cache: ReferenceCache, ask: ProbeOptions) -> ProbeSet:
    source, family = subject.source.checkpoint, subject.source.family
    predicts = subject.predicts_tokens
    if ask.image and (not family.image_inputs or subject.lost_sight):
        raise InputError("This model takes no images. Leave out --image.")
    if ask.text and not predicts:
        raise InputError("This model predicts no text. Leave out --text.")
    tokenizer = None
    if source.has_tokenizer:
        tokenizer = load_tokenizer(source.folder(), trust_remote_code=ask.trust_remote_code)

    windows: list[Probe] = []
    exact: list[Probe] = []
    checks: list[Check] = []
    if predicts:
        context = context_length(subject.source.config)
        windows = _windows(subject, tokenizer, context, ask.text)
        short = probes.short_probe(windows, context)
        configs = subject.source.config, subject.folder.config
        others, checks = length_probes(*configs, short, windows, subject.weight_count, long=ask.long)
        exact = [short, *others]
        if tokenizer is None:
            detail = "The source has no tokenizer, so random ids stood in for text."
            checks.append(Check(name="token ids", status="warning", detail=detail))
    if subject.lost_sight:
        detail = "The folder lacks the source's vision tower, and takes text only."
        checks.append(Check(name="image", status="warning", detail=detail))
    elif family.image_inputs:
        from mlx_assay.models.vision.images import default_picture, open_image

        picture = open_image(ask.image) if ask.image else default_picture()
        inputs = family.image_inputs(source, _QUESTION if predicts else _CAPTIONS, [picture])
        exact.append(Probe("image", inputs, _IMAGE_POSITIONS if predicts else 0))

    steps = _MOST_GREEDY if ask.long else min(_MOST_GREEDY, max(2, _GREEDY_WEIGHTS // subject.weight_count))
    steps = 1 if ask.stream else min(steps, len(exact[0].ids) // 2)
    prompts = [Probe.of(w.kind, w.ids[: min(_PROMPT_TOKENS, len(exact[0].ids) // 2)]) for w in windows[:1]]
    requests = [Recording(probe, blocks=probe is exact[0]) for probe in (*exact, *windows)]
    expected = Expected(source, cache, ask.trust_remote_code)
    results = expected.get([*requests, *(Recording(prompt, greedy=steps) for prompt in prompts)])
    wanted = dict(zip((*exact, *windows), results, strict=False))
    greedy = [
        (prompt, result["ids"].tolist())
        for prompt, result in zip(prompts, results[len(requests) :], strict=True)
    ]
    return ProbeSet(expected, tokenizer, windows, exact, wanted, greedy, checks)


def _windows(subject: ModelPair, tokenizer: Any, context: int, text: Path | None) -> list[Probe]:
    rows = subject.source.weights[subject.embedding].shape[0] if subject.embedding else 0
    vocabulary: int = text_section(subject.source.config).get("vocab_size") or rows
    if tokenizer is None and (text or not vocabulary):
        raise InputError(
            "The source has no tokenizer, so no text can be measured. Copy in its tokenizer files."
        )
    if tokenizer is None:
        return probes.random_windows(vocabulary, context)
    windows = (
        probes.user_windows(tokenizer, text, context) if text else probes.built_in_windows(tokenizer, context)
    )
    if vocabulary and (highest := max(window.ids.max() for window in windows)) >= vocabulary:
        raise InputError(
            f"The source's tokenizer gives the id {highest}, and its model has {vocabulary} tokens. "
            "Check that they belong together."
        )
    return windows
