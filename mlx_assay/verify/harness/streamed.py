"""Run an MLX model in float32 with one block's weights in memory, and watch its modules with taps."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_assay.models.family import Role
from mlx_assay.reference.turns import Turns
from mlx_assay.runtimes.layers import block_lists, last_positions
from mlx_assay.tasks.probes import Probe
from mlx_assay.upstream.mlx.compiling import uncompiled
from mlx_assay.upstream.mlx.cpu_attention import quick_attention
from mlx_assay.upstream.mlx_vlm.scratch import forget, spare
from mlx_assay.verify.harness.definition import DefinitionError, in_definition, in_our_code

T = TypeVar("T")
Read = Callable[[str], mx.array]
"""A parameter by its name. Floats come as float32."""
Outputs = dict[str, np.ndarray]

_LARGE = 1 << 22


@dataclass(frozen=True)
class Call:
    """One call of a module, which a tap may make once, several times or with another input."""

    path: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def input(self) -> mx.array | None:
        return first_array([*self.args, *self.kwargs.values()])

    def run(self) -> Any:
        with in_definition():
            return self.function(*self.args, **self.kwargs)

    def rehearse(self) -> Any:
        """As `run`, but the prompt's cache stays as it was, so that the call can be made again."""
        kwargs = {name: spare(given) for name, given in self.kwargs.items()}
        return replace(self, args=tuple(map(spare, self.args)), kwargs=kwargs).run()

    def fed(self, value: np.ndarray) -> "Call":
        """The same call with another input of the same size."""
        old = self.input
        assert old is not None
        new = mx.array(value).reshape(old.shape)
        kwargs = {name: new if given is old else given for name, given in self.kwargs.items()}
        return replace(self, args=tuple(new if given is old else given for given in self.args), kwargs=kwargs)


Tap = Callable[[Call], Any]
"""It is given each call of a module that has weights, and returns that module's output."""
# Each pass is a greenlet, and so has its own tap.
_TAP: ContextVar[Tap] = ContextVar("tap", default=Call.run)


@contextmanager
def tapped(tap: Tap) -> Iterator[None]:
    token = _TAP.set(tap)
    try:
        yield
    finally:
        _TAP.reset(token)


def first_array(value: Any) -> mx.array | None:
    values = value if isinstance(value, tuple | list) else [value]
    return next((item for item in values if isinstance(item, mx.array)), None)


class Layout:
    """Where a model's parameters and blocks are."""

    def __init__(self, model: nn.Module, role: Callable[[str], Role]) -> None:
        self.role = role
        self.shapes = {name: tuple(value.shape) for name, value in tree_flatten(model.parameters())}
        stacks = dict(block_lists(model))
        decoders = [path for path in stacks if role(path) not in ("tower", "projector")]
        decoder = max(decoders or stacks, key=lambda path: len(stacks[path]), default="")
        self.layers: list[str] = stacks.get(decoder, [])
        towers = [block for path in stacks if path != decoder for block in stacks[path]]
        self.labels = {path: f"tower.{index}" for index, path in enumerate(towers)}
        """Each block's name among the reference's results."""
        self.labels |= {path: f"layer.{index}" for index, path in enumerate(self.layers)}

    def block_of(self, name: str) -> str:
        """Empty for what lies outside the blocks."""
        prefixes = (name[: number.end()] for number in re.finditer(r"\.\d+(?=\.|$)", name))
        return next((prefix for prefix in prefixes if prefix in self.labels), "")

    def layer_of(self, name: str) -> int | None:
        block = self.block_of(name)
        return self.layers.index(block) if block in self.layers and self.role(block) != "tower" else None


class StreamedModel:
    """A model whose blocks get their weights from `read` when they are called, and lose them afterwards."""

    def __init__(self, model: nn.Module, read: Read, role: Callable[[str], Role]) -> None:
        model.eval()
        self.model, self._read = model, read
        self.layout = Layout(model, role)
        self.modules = dict(model.named_modules())
        self._slots = dict(_slots(model))
        large = [
            path
            for path, module in self.modules.items()
            if isinstance(module, nn.Embedding | nn.Linear)
            and module.weight.size >= _LARGE
            and not self.layout.block_of(path)
        ]
        heads = [path for path in large if role(path) in ("head", "other")]
        order = [*(path for path in large if path not in heads), *self.layout.labels, *heads]
        self._owned: dict[str, list[str]] = {part: [] for part in order}
        for name in self.layout.shapes:
            module = name.removesuffix(".weight")
            if part := self.layout.block_of(name) or (module if module in large else ""):
                self._owned[part].append(name)
            else:
                self.assign([name], read)
        self._turns = Turns(order, lambda part: self.assign(self._owned[part], read), self._free)
        for part in order:
            self._free(part)
        for path, module in self.modules.items():
            # A module with no weights, such as an activation, may be shared with other models.
            if path and "_intercept" not in vars(module) and next(_slots(module), None):
                need = partial(self._turns.need, path) if path in large else None
                vars(module).update(_intercept=partial(self._call, path), _need=need)
                module.__class__ = _watched(module.__class__)

    def run(
        self, passes: Sequence[Callable[[], T]], advance: Callable[[float], None] | None = None
    ) -> list[T]:
        """Call each function, so that all their forward passes share each load."""
        try:
            with uncompiled(), quick_attention():
                return self._turns.run(passes, advance)
        finally:
            mx.clear_cache()

    def forward(self, probe: Probe, tap: Tap = Call.run) -> Outputs:
        """`logits` `[kept positions, vocabulary]`, or else the named outputs of a model such as CLIP."""
        inputs = {name: mx.array(value) for name, value in probe.inputs.items()}
        try:
            with tapped(self.keeping(probe.keep, len(probe.ids), tap)), in_definition():
                if hasattr(self.model, "outputs"):
                    return {name: np.asarray(value) for name, value in self.model.outputs(**inputs).items()}
                logits = self.model(inputs.pop("input_ids"), **inputs)
        except DefinitionError as error:
            error.probe = probe
            raise
        return {"logits": np.asarray(logits[0, -probe.keep :].astype(mx.float32))}

    def step(self, ids: mx.array, cache: list[Any]) -> mx.array:
        """Logits `[batch, tokens, vocabulary]` for `ids` `[batch, tokens]` that follow those in the cache."""
        with in_definition():
            return self.model(ids, cache=cache)

    def keeping(self, keep: int, tokens: int, tap: Tap = Call.run) -> Tap:
        """A tap under which the head sees only the last `keep` positions."""

        def cutting(call: Call) -> Any:
            output = tap(call)
            is_last = [call.path] == self.layout.layers[-1:]
            return last_positions(output, call.args, tokens, keep) if is_last else output

        return cutting if keep else tap

    def assign(self, names: Iterable[str], read: Read) -> None:
        for name in names:
            holder, key = self._slots[name]
            holder[key] = value = read(name)
            mx.eval(value)

    @contextmanager
    def holding(self, names: Sequence[str], read: Read) -> Iterator[None]:
        """Give some weights of the running block other values for a while."""
        self.assign(names, read)
        yield
        self.assign(names, self._read)

    def _free(self, part: str) -> None:
        for name in self._owned[part]:
            holder, key = self._slots[name]
            holder[key] = mx.broadcast_to(mx.array(np.nan), self.layout.shapes[name])
        if part not in self.layout.labels:
            mx.clear_cache()

    def _call(self, path: str, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if path not in self._owned:
            return _TAP.get()(Call(path, function, args, kwargs))
        # What is left unevaluated would keep the weights that it depends on in memory.
        mx.eval(args, kwargs)
        self._turns.need(path)
        output = _TAP.get()(Call(path, function, args, kwargs))
        mx.eval(output)
        forget([*args, *kwargs.values()])
        return output


@cache
def _watched(base: Any) -> type:
    """A subclass of a module's class whose calls go through the current tap."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with in_our_code():
            return self._intercept(partial(base.__call__, self), args, kwargs)

    def loading(method: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        """A tied head reads the embedding's weight with no call of the module."""

        def get(self: Any, key: str) -> Any:
            if key == "weight" and self._need:
                with in_our_code():
                    self._need()
            return method(self, key)

        return get

    lookups = {name: loading(getattr(base, name)) for name in ("__getattr__", "__getitem__")}
    return type(base.__name__, (base,), {"__call__": call, **lookups})


def _slots(holder: Any, path: str = "") -> Iterator[tuple[str, tuple[Any, Any]]]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, mx.array):
            yield f"{path}{key}", (holder, key)
        elif isinstance(value, dict | list):
            yield from _slots(value, f"{path}{key}.")
