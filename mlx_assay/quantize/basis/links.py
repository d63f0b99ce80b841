"""Find where a model allows a change of basis, by trying it.

Shapes suggest which tensors may share some channels. A block of each kind is given random weights and a
random change, and a suggestion stands only if the block's output does. No module's name is known here.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.transforms.basis import STREAM, Basis, Change, Kind, Side, in_stream, rebased

_TOKENS, _TOLERANCE = 6, 1e-3
# A rotation turns runs of at most this many channels.
_LARGEST_TURN = 256

Sides = tuple[Side, ...]
Shapes = dict[str, tuple[int, ...]]


class Channels(NamedTuple):
    """A link: channels that allow one kind of change. The first side writes them."""

    kind: Kind
    shape: tuple[int, ...]
    """Of a change's values."""
    sides: Sides
    is_signed: bool = False
    """Whether scales may be negative."""

    @property
    def readers(self) -> list[str]:
        return [side.tensor for side in self.sides if side.reads]

    def change(self, values: np.ndarray) -> Change:
        dtype = np.int32 if self.kind == "order" else np.float32
        return Change(self.kind, values.astype(dtype).reshape(self.shape), self.sides)

    def random(self, *, stretches: bool = True) -> Change:
        """Without `stretches` it is orthogonal."""
        generator = np.random.default_rng(0)
        noise = generator.standard_normal(self.shape)
        sizes = generator.uniform(0.5, 2, self.shape[:2]) ** stretches
        if self.kind == "scale":
            return self.change(sizes * np.sign(noise) ** self.is_signed)
        return self.change(
            noise.argsort() if self.kind == "order" else np.linalg.qr(noise).Q * sizes[..., None]
        )

    def within(self, block: str) -> "Channels":
        sides = (
            side._replace(tensor=f"{block}.{side.tensor}") for side in self.sides if side.tensor != STREAM
        )
        return self._replace(sides=tuple(sides))


class Mlp(NamedTuple):
    order: Channels
    scale: Channels | None


@dataclass
class Links:
    norms: list[Channels] = field(default_factory=list)
    heads: list[Channels] = field(default_factory=list)
    mlps: list[Mlp] = field(default_factory=list)
    stream: dict[Kind, Channels] = field(default_factory=dict)
    """Its scales are signs. Its mix is a rotation, which needs each norm's weight moved to its readers."""


def find_links(
    model: nn.Module, blocks: Sequence[str], outside: Shapes, head: str | None, heads: tuple[int, int]
) -> Links:
    """The model loses its weights. `heads` counts those of the queries and of the values.

    `outside` has the tensors before and after the blocks, of which `head` is an untied head. With none, the
    stream stays as it is. Their part is only a guess, which a run of the whole model must confirm.
    """
    found, tried = Links(), {}
    streams: list[dict[Kind, Channels]] = []
    for path, block, call in _calls(model, blocks):
        shapes = {name: tuple(value.shape) for name, value in tree_flatten(block.parameters())}
        if (layout := tuple(shapes.items())) not in tried:
            tried[layout] = _BlockTrial(block, call, shapes).links(heads)
        own = tried[layout]
        found.norms += [link.within(path) for link in own.norms]
        found.heads += [link.within(path) for link in own.heads]
        found.mlps += [Mlp(order.within(path), scale and scale.within(path)) for order, scale in own.mlps]
        streams.append({kind: link.within(path) for kind, link in own.stream.items()})
    if not outside or len(streams) < len(blocks) or not all(streams):
        return found
    size = streams[0]["order"].shape[1]
    tables = [name for name, shape in outside.items() if shape[1:] == (size,)]
    norms = [name for name, shape in outside.items() if shape == (size,)]
    is_foldable = head is not None and len(norms) == 1
    if head and is_foldable:
        writing = Side(norms[0], -1, offset=found.norms[0].sides[0].offset if found.norms else 0.0)
        found.norms.append(Channels("scale", (1, size), (writing, Side(head, -1, reads=True))))
    for kind, first in streams[0].items():
        if all(kind in stream for stream in streams) and (kind != "mix" or is_foldable):
            ends = (STREAM, *tables, *(norms if kind == "order" else ()))
            sides = [Side(name, -1, repeats=first.sides[0].repeats) for name in ends]
            sides += [side for stream in streams for side in stream[kind].sides]
            found.stream[kind] = first._replace(sides=tuple(sides))
    return found


class _Call(NamedTuple):
    arguments: tuple[Any, ...]
    """The first is the hidden states."""
    keywords: dict[str, Any]


def _calls(model: nn.Module, blocks: Sequence[str]) -> list[tuple[str, nn.Module, _Call]]:
    """What each block is called with. MLX is lazy, so no block runs."""
    modules, calls = dict(model.named_modules()), []

    def noting(path: str, base: Any) -> type:
        def call(block: nn.Module, *arguments: Any, **keywords: Any) -> Any:
            block.__class__ = base
            if arguments and isinstance(arguments[0], mx.array):
                calls.append((path, block, _Call(arguments, keywords)))
            return block(*arguments, **keywords)

        return type(base.__name__, (base,), {"__call__": call})

    _blank(model)
    model.eval()
    for path in blocks:
        modules[path].__class__ = noting(path, type(modules[path]))
    model(mx.arange(_TOKENS)[None])
    return calls


def _blank(module: nn.Module) -> None:
    """A constant takes no memory."""
    filled = lambda value: mx.broadcast_to(mx.array(0.01).astype(value.dtype), value.shape)  # noqa: E731
    module.update(tree_map(filled, module.parameters()))


class _BlockTrial:
    def __init__(self, block: nn.Module, call: _Call, shapes: Shapes) -> None:
        self._block, self._call, self._shapes = block, call, shapes
        self._matrices = {n: shape for n, shape in shapes.items() if n.endswith(".weight") and len(shape) > 1}
        generator, self._size = np.random.default_rng(0), call.arguments[0].shape[-1]
        self._hidden = generator.standard_normal(call.arguments[0].shape, np.float32)
        self._weights = {}
        for name, value in tree_flatten(block.parameters()):
            if mx.issubdtype(value.dtype, mx.floating):
                values = generator.random(value.shape, np.float32) + np.float32(0.5)
                if name in self._matrices:
                    values = (values - 1) * np.float32(3 * value.shape[-1] ** -0.5)
                self._weights[name] = LazyTensor.of(np.asarray(values))
        self._hold(self._weights)
        self._output = self._run(self._hidden)

    def links(self, heads: tuple[int, int]) -> Links:
        found = Links()
        for reader in self._matrices:
            if mlp := self._mlp(reader):
                found.mlps.append(mlp)
            elif link := self._first(self._head_links(reader, *heads)):
                found.heads.append(link)
        # What ends an MLP or an attention writes the stream, and what starts one reads it.
        inner = [*(mlp.order for mlp in found.mlps), *found.heads]
        known = {side.tensor: side.reads for link in inner for side in link.sides}
        square = [
            n for n, shape in self._matrices.items() if shape[-2:] == (self._size,) * 2 and n not in known
        ]
        writers = [n for n, shape in self._matrices.items() if shape[-2] == self._size and known.get(n, True)]
        norms = [n for n, shape in self._shapes.items() if shape == (self._size,) and n.count(".") == 1]
        norms = [name for name in norms if _weight_of(name) not in self._matrices]
        for extra in (None, *square):
            turned = self._stream_sides([name for name in writers if name == extra or name not in square])
            order = Channels("order", (1, self._size), (*turned, *(Side(name, -1) for name in norms)))
            if self._holds([order.random()]):
                readers = [side.tensor for side in turned if side.reads]
                tries = (self._norm_links(name, readers) for name in norms if name.endswith(".weight"))
                found.norms = [link for link in map(self._first, tries) if link]
                found.stream = {"order": order, **self._turns(turned, found.norms)}
                break
        _blank(self._block)
        return found

    def _mlp(self, reader: str) -> Mlp | None:
        *experts, _, count = self._matrices[reader]
        shape, reading = (experts[0] if experts else 1, count), Side(reader, -1, reads=True)
        writers = [
            self._writing(name, start=start)
            for name, (*stack, rows, _) in self._siblings(reader)
            if stack == experts and rows in (count, 2 * count)
            for start in range(0, rows, count)
        ]
        order = Channels("order", shape, (*(side for sides in writers for side in sides), reading))
        if not (writers and self._holds([order.random()])):
            return None
        scales = (
            Channels("scale", shape, (*sides, reading), sign) for sign in (True, False) for sides in writers
        )
        return Mlp(order, self._first(scales))

    def _head_links(self, reader: str, heads: int, shared: int) -> Iterator[Channels]:
        """The values are a matrix's last rows, or the last of each head's."""
        *experts, _, columns = self._matrices[reader]
        if experts or columns % heads or heads % shared:
            return
        size, reading = columns // heads, Side(reader, -1, reads=True, repeats=heads // shared)
        for name, (*stack, rows, _) in self._siblings(reader):
            for runs in (1, shared) if rows > shared * size else (1,):
                if not stack and not rows % runs and rows >= shared * size:
                    sides = self._writing(name, start=(rows - shared * size) // runs, runs=runs)
                    yield Channels("mix", (shared, size, size), (*sides, reading))

    def _norm_links(self, norm: str, readers: list[str]) -> Iterator[Channels]:
        """One of the block's modules reads a norm, or they all do, or those that lie in the block itself."""
        owner: Callable[[str], str] = lambda name: name.partition(".")[0]  # noqa: E731
        choices = [
            [name for name in readers if owner(name) == key] for key in dict.fromkeys(map(owner, readers))
        ]
        bias = [Side(name, -1) for name in (_bias_of(norm),) if name in self._shapes]
        for chosen in (*choices, readers):
            for offset in (0.0, 1.0):
                reading = (Side(name, -1, reads=True) for name in chosen)
                yield Channels("scale", (1, self._size), (Side(norm, -1, offset=offset), *bias, *reading))

    def _stream_sides(self, writers: list[str]) -> Sides:
        readers = (n for n, shape in self._matrices.items() if shape[-1] == self._size and n not in writers)
        return (
            *(side for name in writers for side in self._writing(name)),
            *(Side(name, -1, reads=True) for name in readers),
            Side(STREAM, -1),
        )

    def _turns(self, sides: Sides, norms: list[Channels]) -> dict[Kind, Channels]:
        signs = Channels("scale", (1, self._size), sides, is_signed=True)
        if not self._holds([signs.random(stretches=False)]):
            return {}
        size = max(size for size in range(1, _LARGEST_TURN + 1) if not self._size % size)
        turn = Channels(
            "mix", (1, size, size), tuple(side._replace(repeats=self._size // size) for side in sides)
        )
        folds = [folded(link, self._weights[link.sides[0].tensor].read()) for link in norms]
        if self._holds([*folds, turn.random(stretches=False)]):
            return {"scale": signs, "mix": turn}
        return {"scale": signs}

    def _siblings(self, name: str) -> list[tuple[str, tuple[int, ...]]]:
        parent = name.split(".")[:-2]
        return [
            (n, shape) for n, shape in self._matrices.items() if n != name and n.split(".")[:-2] == parent
        ]

    def _writing(self, name: str, *, start: int = 0, runs: int = 1) -> Sides:
        side = partial(Side, start=start, runs=runs)
        has_bias = self._shapes.get(_bias_of(name)) == self._shapes[name][:-1]
        return (side(name, -2), side(_bias_of(name), -1)) if has_bias else (side(name, -2),)

    def _first(self, links: Iterator[Channels]) -> Channels | None:
        return next((link for link in links if self._holds([link.random()])), None)

    def _holds(self, basis: Basis) -> bool:
        changed = rebased(self._weights, basis)
        self._hold(changed)
        output = self._run(in_stream(self._hidden, basis))
        self._hold({name: self._weights[name] for name in changed})
        wanted = in_stream(self._output, basis)
        return bool(
            np.linalg.norm(output - wanted) < _TOLERANCE * np.linalg.norm(self._output - self._hidden)
        )

    def _hold(self, weights: dict[str, LazyTensor]) -> None:
        self._block.load_weights(
            [(name, mx.array(each.read())) for name, each in weights.items()], strict=False
        )

    def _run(self, hidden: np.ndarray) -> np.ndarray:
        output = self._block(mx.array(hidden), *self._call.arguments[1:], **self._call.keywords)
        return np.array(output if isinstance(output, mx.array) else output[0])


def folded(norm: Channels, weight: np.ndarray) -> Change:
    """The change that moves a norm's weight into its readers."""
    with np.errstate(divide="ignore"):
        return norm.change(1 / (weight.astype(np.float32) + norm.sides[0].offset))


def _weight_of(name: str) -> str:
    return f"{name.rpartition('.')[0]}.weight"


def _bias_of(name: str) -> str:
    return f"{name.rpartition('.')[0]}.bias"
