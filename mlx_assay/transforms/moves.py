"""Ways to rename tensors and regroup their rows. Each has an inverse, and changes no value.

A move names tensors by whole parts of their paths, so one move serves every layer. It leaves alone the
tensors that it has moved already.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

import mlx.core as mx

Weights = dict[str, mx.array]


@dataclass(frozen=True)
class Rename:
    old: str
    new: str
    leading_axes: int = 0
    """1 gives the tensor a first axis of length 1, and -1 takes that away."""

    def __call__(self, weights: Weights) -> Weights:
        moved = {}
        for name, weight in weights.items():
            if (renamed := self.name(name)) != name and self.leading_axes:
                weight = weight[None] if self.leading_axes > 0 else weight.flatten(0, 1)
            moved[renamed] = weight
        return moved

    def name(self, name: str) -> str:
        return f".{name}.".replace(f".{self.old}.", f".{self.new}.")[1:-1]

    def inverse(self) -> "Rename":
        return Rename(self.new, self.old, -self.leading_axes)


@dataclass(frozen=True)
class _Fusion:
    """One linear layer whose rows are those of several others, in order."""

    whole: str
    parts: tuple[str, ...]
    rows: tuple[int, ...]
    rotated: tuple[str, ...] = ()
    """The parts whose RoPE pairs are neighbours, where the whole has each pair half a head apart."""
    head_dim: int = 0

    def joined(self, parts: Iterable[mx.array]) -> mx.array:
        return mx.concatenate([self._paired(*each, (-1, 2)) for each in zip(self.parts, parts, strict=True)])

    def separated(self, whole: mx.array) -> list[mx.array]:
        parts = mx.split(whole, list(accumulate(self.rows[:-1])))
        return [self._paired(*each, (2, -1)) for each in zip(self.parts, parts, strict=True)]

    def _paired(self, part: str, rows: mx.array, head: tuple[int, int]) -> mx.array:
        if part not in self.rotated:
            return rows
        heads = rows.reshape(len(rows) // self.head_dim, *head, rows.size // len(rows))
        return heads.swapaxes(1, 2).reshape(rows.shape)


@dataclass(frozen=True)
class Join(_Fusion):
    def __call__(self, weights: Weights) -> Weights:
        moved = dict(weights)
        for parent, kind in tensors_of(self.parts[0], weights):
            parts = (moved.pop(f"{parent}{part}.{kind}") for part in self.parts)
            moved[f"{parent}{self.whole}.{kind}"] = self.joined(parts)
        return moved

    def inverse(self) -> "Separate":
        return Separate(**vars(self))


@dataclass(frozen=True)
class Separate(_Fusion):
    def __call__(self, weights: Weights) -> Weights:
        moved = dict(weights)
        for parent, kind in tensors_of(self.whole, weights):
            parts = self.separated(moved.pop(f"{parent}{self.whole}.{kind}"))
            moved.update(zip((f"{parent}{part}.{kind}" for part in self.parts), parts, strict=True))
        return moved

    def inverse(self) -> Join:
        return Join(**vars(self))


@dataclass(frozen=True)
class ZeroBias:
    """For a definition in which one switch gives a bias to this layer too."""

    module: str
    removes: bool = False

    def __call__(self, weights: Weights) -> Weights:
        layers = [f"{parent}{self.module}" for parent, _ in tensors_of(self.module, weights)]
        if self.removes:
            biases = {f"{layer}.bias" for layer in layers}
            return {name: weight for name, weight in weights.items() if name not in biases}
        matrices = {layer: weights[f"{layer}.weight"] for layer in layers}
        return {f"{layer}.bias": mx.zeros(len(m), m.dtype) for layer, m in matrices.items()} | weights

    def inverse(self) -> "ZeroBias":
        return ZeroBias(self.module, not self.removes)


Move = Rename | Join | Separate | ZeroBias


def tensors_of(module: str, names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """For each weight and bias of a module with this last name: the path before it, and which of the two."""
    pattern = re.compile(rf"(.*\.){re.escape(module)}\.(weight|bias)")
    return ((match[1], match[2]) for name in names if (match := pattern.fullmatch(name)))
