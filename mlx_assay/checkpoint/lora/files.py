"""Read a PEFT or an mlx-lm adapter into one form."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from mlx_assay.checkpoint.formats.pickled import read_pickled
from mlx_assay.checkpoint.formats.safetensors import read_header
from mlx_assay.checkpoint.locate import model_inside, open_source
from mlx_assay.checkpoint.lora.methods import Start, is_ia3, require_followable, start_of
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.checkpoint.text import Config, read_json
from mlx_assay.checkpoint.training import refuse_ungathered, without_wrappers
from mlx_assay.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
PICKLED_PEFT_WEIGHTS = "adapter_model.bin"
MLX_WEIGHTS = "adapters.safetensors"
PEFT_PREFIX = "base_model.model."

_PEFT_PART = re.compile(
    r"(.+)\.lora_(A|B|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?"
)
_IA3_PART = re.compile(r"(.+)\.ia3_(l)(?:\.default)?")
_TOKEN_ROWS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta")
_TOKEN_COPY = re.compile(r"\.trainable_tokens_(original|delta\.)")
_MLX_PART = re.compile(r"(.+)\.(lora_a|lora_b|m)")


@dataclass(frozen=True)
class Update:
    """A weight `[rows, columns]` gains `scale · left @ right`. A Linear's rows are its outputs."""

    left: LazyTensor
    """`[rows, rank]`"""
    right: LazyTensor
    """`[rank, columns]`"""
    scale: float
    magnitude: LazyTensor | None = None
    """`[rows]`: the norm of each merged row, for DoRA (Liu et al., 2024, arXiv:2402.09353)."""
    by_columns: bool = False
    """The magnitude is `[columns]` instead, as PEFT has it for an embedding."""
    start: Start | None = None
    """The weight first loses the part that training started from."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0], self.right.shape[1]

    @property
    def rank(self) -> int:
        return self.right.shape[0]

    def equals(self, other: "Update") -> bool:
        pairs = ((self.left, other.left), (self.right, other.right))
        same = all(np.array_equal(ours.read(), theirs.read()) for ours, theirs in pairs)
        return same and self.scale == other.scale and not (self.magnitude or other.magnitude)


class Edit(NamedTuple):
    """A tensor becomes `tensor · values`, or `tensor + values`. An axis of length 1 is broadcast."""

    operation: np.ufunc
    values: LazyTensor


class TokenRows(NamedTuple):
    """PEFT's trainable tokens: rows `[tokens, hidden]` that take the place of a weight's own."""

    tokens: list[int]
    values: LazyTensor


@dataclass(frozen=True)
class Adapter:
    source: Source
    layout: Literal["peft", "mlx-lm"]
    base: str | None
    """The model that its config says it was trained on."""
    updates: dict[str, Update]
    """By module. Experts come one by one, as `experts.3.up_proj`, however they were stored."""
    replacements: dict[str, LazyTensor]
    """Whole tensors, by name: PEFT's `modules_to_save`, trained biases, or a full fine-tune."""
    base_copies: dict[str, LazyTensor]
    """Base tensors as they were in training, which PEFT saves for the embedding and the head."""
    token_rows: dict[str, TokenRows] = field(default_factory=dict)
    """By module."""
    base_revision: str | None = None
    edits: dict[str, Edit] = field(default_factory=dict)
    """By tensor: `lora_bias`, and IA3's gains (Liu et al., 2022, arXiv:2205.05638)."""

    @property
    def start(self) -> Start | None:
        return next((update.start for update in self.updates.values() if update.start), None)

    def whole_tensors(self) -> "Adapter":
        """Only the tensors that it puts in place of the model's."""
        return replace(self, updates={}, token_rows={}, edits={})

    def untrained(self) -> "Adapter":
        """What makes the base into the model that PEFT puts the adapter's layers on."""
        starts = {
            module: replace(update, left=_view(update.left, np.zeros_like), magnitude=None)
            for module, update in self.updates.items()
            if update.start
        }
        return replace(self.whole_tensors(), updates=starts)


def open_adapter(adapter: str | Path) -> Adapter:
    """Read the adapter in a folder or a Hub repo."""
    return read_adapter(model_inside(open_source(adapter)))


def peft_weights(source: Source) -> str:
    """The file that PEFT would load."""
    is_pickled = PEFT_WEIGHTS not in source.files and PICKLED_PEFT_WEIGHTS in source.files
    return PICKLED_PEFT_WEIGHTS if is_pickled else PEFT_WEIGHTS


def read_adapter(source: Source) -> Adapter:
    if ADAPTER_CONFIG not in source.files:
        raise InputError(f"{source.id} has no {ADAPTER_CONFIG}. Give the folder of a PEFT or mlx-lm adapter.")
    config = read_json(source.path(ADAPTER_CONFIG))
    is_peft = "peft_type" in config or MLX_WEIGHTS not in source.files
    weights = peft_weights(source) if is_peft else MLX_WEIGHTS
    if weights not in source.files:
        raise InputError(f"{source.id} has neither {PEFT_WEIGHTS} nor {MLX_WEIGHTS}. Download its weights.")
    tensors = read_pickled(source, weights) if weights.endswith(".bin") else read_header(source, weights)[0]
    refuse_ungathered(tensors)
    if not tensors:
        raise InputError(f"{weights} in {source.id} holds no tensor. Save the adapter again.")
    return (_from_peft if is_peft else _from_mlx_lm)(source, config, tensors)


def _from_peft(source: Source, config: Config, tensors: dict[str, LazyTensor]) -> Adapter:
    require_followable(config)
    tensors = {without_wrappers(name): tensor for name, tensor in tensors.items()}
    # After adding tokens, PEFT also saves the module that one in `modules_to_save` replaced. It never runs.
    tensors = {name: tensor for name, tensor in tensors.items() if ".original_module." not in name}
    # With them it saves the trained rows a second time, under the adapter's name.
    tensors = {name: tensor for name, tensor in tensors.items() if not _TOKEN_COPY.search(name)}
    modules, others = _by_module(tensors, _IA3_PART if is_ia3(config) else _PEFT_PART)
    if is_ia3(config) and (stray := next(filter(None, map(_PEFT_PART.fullmatch, others)), None)):
        raise _damaged(stray[1])
    updates, edits = ({}, dict(_gains(modules))) if is_ia3(config) else _low_rank(config, modules)
    copies = {name: others.pop(name) for name in list(others) if name.endswith(".base_layer.weight")}
    base = _text(config.get("base_model_name_or_path"))
    rows = {
        match[1]: _token_rows(config, match[1], _finite(match[0], others.pop(match[0])))
        for match in map(_TOKEN_ROWS.fullmatch, list(others))
        if match
    }
    revision = _text(config.get("revision"))
    replacements = _unwrapped(others)
    return Adapter(source, "peft", base, updates, replacements, _unwrapped(copies), rows, revision, edits)


def _low_rank(
    config: Config, modules: dict[str, dict[str, LazyTensor]]
) -> tuple[dict[str, Update], dict[str, Edit]]:
    updates: dict[str, Update] = {}
    edits, start = {}, start_of(config)
    for module, parts in modules.items():
        magnitude, bias = parts.pop("magnitude_vector", None), parts.pop("B.bias", None)
        if bool(config.get("use_dora")) != bool(magnitude) or bool(config.get("lora_bias")) != bool(bias):
            raise _damaged(module)
        if embeds := any(part.startswith("embedding") for part in parts):
            left, right = map(_transposed, _pair(module, parts, "embedding_A", "embedding_B"))
        else:
            left, right = _pair(module, parts, "B", "A")
        if config.get("target_parameters") and re.search(r"\.experts(\.base_layer)*$", module):
            # PEFT has neither for them.
            if start or bias:
                raise _damaged(module)
            updates.update(_fused_experts(config, module, left, right))
            continue
        rank, scale = _rank_and_scale(config, module)
        # An embedding starts from zero, whatever the config says.
        update = Update(left, right, scale, magnitude, embeds and bool(magnitude), None if embeds else start)
        updates[module] = _checked(module, update, rank)
        if bias:
            if bias.shape != update.shape[:1]:
                raise _damaged(module)
            edits[f"{module}.bias"] = Edit(np.add, _view(bias, partial(np.multiply, scale)))
    return updates, edits


def _gains(modules: dict[str, dict[str, LazyTensor]]) -> Iterator[tuple[str, Edit]]:
    """IA3 scales a layer's inputs by `[1, inputs]`, or its outputs, bias included, by `[outputs, 1]`."""
    for module, parts in modules.items():
        [gains] = _pair(module, parts, "l")
        if 1 not in gains.shape:
            raise _damaged(module)
        yield f"{module}.weight", Edit(np.multiply, gains)
        if gains.shape[1] == 1:
            yield f"{module}.bias", Edit(np.multiply, _view(gains, np.ravel))


def _token_rows(config: Config, module: str, values: LazyTensor) -> TokenRows:
    tokens = config.get("trainable_token_indices")
    if isinstance(tokens, dict):
        # A tied head has its embedding's tokens, and is not listed.
        tokens = next(
            (listed for key, listed in tokens.items() if module.endswith(key)),
            next(iter(tokens.values()), None),
        )
    is_listed = isinstance(tokens, list) and tokens and all(type(i) is int and i >= 0 for i in tokens)
    if not (tokens and is_listed and values.shape[:-1] == (len(tokens),)):
        raise _damaged(module)
    return TokenRows(tokens, values)


def _rank_and_scale(config: Config, module: str) -> tuple[int, float]:
    def setting(key: str, patterns: str) -> float:
        try:
            for pattern, value in (config.get(patterns) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return _number(value, patterns)
        except (AttributeError, re.error) as error:
            raise InputError(f"{patterns} in {ADAPTER_CONFIG} must map patterns to numbers.") from error
        return _number(config.get(key, 8), key)

    rank, alpha = int(setting("r", "rank_pattern")), setting("lora_alpha", "alpha_pattern")
    if rank < 1:
        raise _damaged(module)
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def has_older_experts(config: Config) -> bool:
    """Before 0.19.1, PEFT took experts' outputs for their inputs. Later ones misread what it saved."""
    version = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(config.get("peft_version")))
    is_older = version is not None and tuple(map(int, version.groups())) < (0, 19, 1)
    return is_older and bool(config.get("target_parameters"))


def _fused_experts(
    config: Config, module: str, left: LazyTensor, right: LazyTensor
) -> Iterator[tuple[str, Update]]:
    """PEFT's update of all experts at once: `left [rows, rank · experts]`, `right [experts · rank, columns]`.

    It wraps the module once for each parameter, so the name says which only by its depth.
    """
    depth, prefix = module.count(".base_layer"), module.replace(".base_layer", "")
    targets = config["target_parameters"]
    endings = tuple(f".{target}" for target in (targets if isinstance(targets, list) else [targets]))
    parameters = ("down_proj", "gate_up_proj", "up_proj")
    outermost_first = [name for name in parameters if f".{prefix}.{name}".endswith(endings)]
    if depth >= len(outermost_first):
        raise InputError(f"target_parameters on {prefix} is not supported. Merge the adapter in PEFT.")
    parameter = outermost_first[depth]
    rank, scale = _rank_and_scale(config, f"{prefix}.{parameter}")
    names = ("gate_proj", "up_proj") if parameter == "gate_up_proj" else (parameter,)
    experts = right.shape[0] // rank
    if not experts or left.shape[1] != experts * rank or right.shape[0] != experts * rank:
        raise _damaged(module)
    for expert in range(experts):
        own_left, own_right = np.s_[:, expert::experts], np.s_[expert * rank : (expert + 1) * rank]
        up, down = _part(left, own_left), _part(right, own_right)
        if has_older_experts(config):
            up, down = _transposed(down), _transposed(up)
        rows = up.shape[0] // len(names)
        for index, name in enumerate(names):
            own_rows = _part(up, np.s_[index * rows : (index + 1) * rows])
            yield f"{prefix}.{expert}.{name}", Update(own_rows, down, scale)


def _from_mlx_lm(source: Source, config: Config, tensors: dict[str, LazyTensor]) -> Adapter:
    modules, others = _by_module(tensors, _MLX_PART)
    settings = config.get("lora_parameters")
    updates = {}
    for module, parts in modules.items():
        scale = _number(settings.get("scale") if isinstance(settings, dict) else None, "scale")
        magnitude = parts.pop("m", None)
        if any(len(part.shape) == 3 for part in parts.values()):
            down, up = _pair(module, parts, "lora_a", "lora_b", axes=3)
            if len({down.shape[0], up.shape[0]}) > 1 or magnitude:
                raise _damaged(module)
            for expert in range(down.shape[0]):
                name = module.replace("switch_mlp", f"experts.{expert}")
                updates[name] = _checked(module, Update(_part(up, expert), _part(down, expert), scale))
            continue
        left, right = _pair(module, parts, "lora_a", "lora_b")
        if not is_embedding(module):
            left, right = _transposed(right), _transposed(left)
        updates[module] = _checked(module, Update(left, right, scale, magnitude))
    return Adapter(source, "mlx-lm", _text(config.get("model")), updates, others, {})


def is_embedding(module: str) -> bool:
    """Whether a module is an embedding, judged by its name. GPT-NeoX's `embed_out` is a head."""
    return bool(re.search(r"(^|\.)(embed_(tokens|in)\w*|\w*embeddings?|wte|wpe)$", module))


def is_token_embedding(module: str) -> bool:
    return is_embedding(module) and not re.search("pos|wpe|vision|patch|per_layer", module)


def _by_module(
    tensors: dict[str, LazyTensor], part: re.Pattern
) -> tuple[dict[str, dict[str, LazyTensor]], dict[str, LazyTensor]]:
    modules: dict[str, dict[str, LazyTensor]] = {}
    others = {}
    for name, tensor in tensors.items():
        if match := part.fullmatch(name):
            modules.setdefault(match[1], {})[match[2]] = _finite(name, tensor)
        else:
            others[name] = tensor
    return modules, others


def _pair(module: str, parts: dict[str, LazyTensor], *names: str, axes: int = 2) -> list[LazyTensor]:
    if parts.keys() != set(names):
        raise _damaged(module)
    if any(len(part.shape) != axes for part in parts.values()):
        raise InputError(f"The adapter's {module} is not a linear layer. Merge the adapter in PEFT.")
    return [parts[name] for name in names]


def _checked(module: str, update: Update, rank: int | None = None) -> Update:
    ranks = {update.left.shape[1], update.rank, rank or update.rank}
    if len(ranks) > 1 or (update.start and update.rank > min(update.shape)):
        raise _damaged(module)
    if update.magnitude and update.magnitude.shape != (update.shape[update.by_columns],):
        raise _damaged(module)
    return update


def _damaged(module: str) -> InputError:
    return InputError(f"The adapter's tensors for {module} do not fit {ADAPTER_CONFIG}. Save it again.")


def _number(value: Any, key: str) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e12:
        raise InputError(f"{key} in {ADAPTER_CONFIG} must be a number. Mend it, or save the adapter again.")
    return value


def _text(value: Any) -> str | None:
    return value if value and isinstance(value, str) else None


def _unwrapped(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    return {
        re.sub(r"\.(token_adapter|base_layer|modules_to_save(\.default)?)(?=\.)", "", name): t
        for name, t in tensors.items()
    }


def _finite(name: str, tensor: LazyTensor) -> LazyTensor:
    """The tensor as float32. NaN and infinity are refused."""

    def read(start: int, stop: int) -> np.ndarray:
        values = tensor.read_flat(start, stop).astype(np.float32)
        if not np.isfinite(values).all():
            raise InputError(f"The adapter's {name} holds NaN or infinity. Use an earlier checkpoint of it.")
        return values

    return LazyTensor(tensor.shape, np.dtype("float32"), read)


def _view(tensor: LazyTensor, view: Callable[[np.ndarray], np.ndarray]) -> LazyTensor:
    shape = view(np.broadcast_to(0, tensor.shape)).shape
    return LazyTensor(shape, tensor.dtype, lambda start, stop: view(tensor.read()).flatten()[start:stop])


def _transposed(tensor: LazyTensor) -> LazyTensor:
    return _view(tensor, np.transpose)


def _part(tensor: LazyTensor, index: Any) -> LazyTensor:
    return _view(tensor, lambda array: array[index])
