"""Run a lazily loaded stock model with one layer's weights in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import ml_dtypes
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_assay.inputs import Inputs
from mlx_assay.reference.turns import Turns
from mlx_assay.runtimes.messages import Sweep
from mlx_assay.upstream.mlx.compiling import uncompiled
from mlx_assay.upstream.mlx.cpu_attention import quick_attention
from mlx_assay.upstream.mlx.cpu_products import quick_products
from mlx_assay.upstream.mlx_vlm.scratch import forget

# Embeddings of more bytes than this are worth a second load, which frees them while the layers run.
_LARGE = 1 << 27
# Each prompt is a greenlet, and so has its own: its tokens, and how many of the last ones get logits.
_KEPT: ContextVar[tuple[int, int]] = ContextVar("kept", default=(0, 0))


@dataclass
class LoadedFolder:
    """A folder as a stock runtime has opened it."""

    first: nn.Module | None
    load: Callable[[], nn.Module]
    """Another model, with no weight read yet. An array that was read stays in memory until it is dropped."""
    logits: Callable[[nn.Module, Inputs], mx.array]

    def take_model(self) -> nn.Module:
        model, self.first = self.first, None
        return self.load() if model is None else model


@contextmanager
def quick_on_cpu() -> Iterator[None]:
    """A stock model computes the same in here, and many times faster on a CPU."""
    products = quick_products() if mx.default_device() == mx.cpu else nullcontext()
    with uncompiled(), products, quick_attention():
        yield


def block_lists(module: nn.Module, path: str = "") -> Iterator[tuple[str, list[str]]]:
    """The outermost lists of blocks, each with the paths of its blocks."""
    for name, child in module.items():
        if isinstance(child, nn.Module):
            yield from block_lists(child, f"{path}{name}.")
        elif isinstance(child, list) and child and all(_is_block(item) for item in child):
            yield path + name, [f"{path}{name}.{index}" for index in range(len(child))]


def last_positions(output: Any, args: Sequence[Any], tokens: int, keep: int) -> Any:
    """The last block's output `[1, tokens, ...]`, cut to `keep` positions: a long prompt's logits are huge.

    Some models hand each block a list of earlier states, and mix those in before the head. They are cut too.
    """

    def is_whole(value: Any) -> bool:
        return isinstance(value, mx.array) and value.shape[:2] == (1, tokens)

    if not keep or not is_whole(output):
        return output
    for states in args:
        if isinstance(states, list) and all(map(is_whole, states)):
            states[:] = [state[:, -keep:] for state in states]
    return output[:, -keep:]


def run_sweep(
    folder: LoadedFolder,
    sweep: Sweep,
    answer: Callable[[int, np.ndarray], None],
    ask: Callable[[str], np.ndarray | None],
) -> None:
    """Give each prompt's number and logits to `answer`. `ask` gives a weight in place of the folder's."""
    model = folder.take_model()
    _Layers(model, folder, sweep, ask).run(
        [
            partial(_forward, folder, model, *prompt, partial(answer, at))
            for at, prompt in enumerate(sweep.prompts)
        ]
    )


def run_streamed(
    folder: LoadedFolder, cast: tuple[tuple[str, ...], str] | None, passes: Sequence[Callable[[], Any]]
) -> list[Any]:
    """The results of functions that call the folder's first model. They share each load of a layer."""
    return _Layers(folder.take_model(), folder, Sweep([], cast), lambda _: None).run(passes)


def _forward(
    folder: LoadedFolder, model: nn.Module, inputs: Inputs, keep: int, answer: Callable[[np.ndarray], None]
) -> None:
    _KEPT.set((inputs["input_ids"].shape[1], keep))
    logits = mx.contiguous(folder.logits(model, inputs)[0, -keep:])
    mx.eval(logits)
    mx.clear_cache()
    is_bfloat = logits.dtype == mx.bfloat16
    answer(np.asarray(logits.view(mx.uint16)).view(ml_dtypes.bfloat16) if is_bfloat else np.asarray(logits))


class _Layers:
    def __init__(
        self, model: nn.Module, folder: LoadedFolder, sweep: Sweep, ask: Callable[[str], np.ndarray | None]
    ) -> None:
        self._model, self._folder, self._sweep, self._ask = model, folder, sweep, ask
        self._unread = dict(tree_flatten(model.parameters()))
        modules, lists = dict(model.named_modules()), [paths for _, paths in block_lists(model)]
        language = {id(module) for module in getattr(model, "language_model", model).modules()}
        # A tower runs before the decoder, which is the language model's longest list.
        lists.sort(key=lambda paths: (id(modules[paths[0]]) in language, len(paths)))
        blocks = [path for paths in lists for path in paths]
        self._names = {
            path: [f"{path}.{name}" for name, _ in tree_flatten(modules[path].parameters())]
            for path in blocks
        }
        self._outside = list(self._unread.keys() - {name for names in self._names.values() for name in names})
        self._drops_outside = not sweep.asks_for_weights and (
            sum(self._unread[name].nbytes for name in self._outside) > _LARGE
        )
        self._decoder = lists[-1] if lists else []
        self._turns = Turns(blocks, self._load, self._free)
        self._assign(self._outside)
        for path in blocks:
            vars(modules[path])["_around"] = partial(self._call, path)
            modules[path].__class__ = _wrapped(modules[path].__class__)

    def run(self, passes: Sequence[Callable[[], Any]]) -> list[Any]:
        results = self._turns.run(passes)
        # The model refers to itself, and would keep its embeddings until the next collection.
        self._blank(self._outside)
        return results

    def _call(self, path: str, block: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # What is left unevaluated would keep the weights that it depends on in memory.
        mx.eval(args, kwargs)
        self._turns.need(path)
        output = block(*args, **kwargs)
        mx.eval(output)
        forget([*args, *kwargs.values()])
        return last_positions(output, args, *_KEPT.get()) if [path] == self._decoder[-1:] else output

    def _load(self, path: str) -> None:
        if self._drops_outside and path == self._decoder[0]:
            self._assign(self._outside)
        self._assign(self._names[path])

    def _free(self, path: str) -> None:
        self._blank(self._names[path])

    def _assign(self, names: list[str]) -> None:
        if not self._unread.keys() >= set(names):
            self._unread = dict(tree_flatten(self._folder.load().parameters()))
        for name in names:
            holder, key = self._slot(name)
            holder[key] = self._cast(name, self._unread.pop(name))

    def _blank(self, names: list[str]) -> None:
        """NaN takes no memory, and shows if a weight is read while its layer is not running."""
        for holder, key in map(self._slot, names):
            holder[key] = mx.broadcast_to(mx.array(np.nan).astype(holder[key].dtype), holder[key].shape)

    def _cast(self, name: str, value: mx.array) -> mx.array:
        if self._sweep.cast is None or value.dtype not in [getattr(mx, each) for each in self._sweep.cast[0]]:
            return value
        if self._sweep.asks_for_weights and (given := self._ask(name)) is not None:
            value = mx.array(given)
        return value.astype(getattr(mx, self._sweep.cast[1]))

    def _slot(self, name: str) -> tuple[Any, Any]:
        holder, (*path, last) = self._model, name.split(".")
        for key in path:
            holder = holder[int(key) if isinstance(holder, list) else key]
        return holder, int(last) if isinstance(holder, list) else last


@cache
def _wrapped(base: Any) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._around(partial(base.__call__, self), *args, **kwargs)

    return type(base.__name__, (base,), {"__call__": call})


def _is_block(item: Any) -> bool:
    return isinstance(item, nn.Module) and any(isinstance(value, nn.Module) for value in item.values())
