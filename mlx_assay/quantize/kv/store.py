"""One layer's keys, or its values: a few in floats, and the rest quantized in groups of tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlx_assay.kernels import expand_packed
from mlx_assay.quantize.kv.setting import FLOAT_BITS

# How many tokens are expanded to floats at a time, on a CPU, where `quantized_matmul` is slow.
_SPAN = 512


@dataclass(frozen=True)
class Store:
    """Tokens in order: `head`, `body`, `tail`. No array is written in place, so copies share memory.

    A group is one channel over `group_size` tokens. An outlier channel so has a scale and an offset to
    itself, and the head size does not matter.
    """

    bits: int
    group_size: int
    rotated: bool
    """Whether the channels of `body` are mixed by a Hadamard transform."""
    head: mx.array
    """The first tokens, `[batch, heads, tokens, size]`."""
    body: tuple[mx.array, ...]
    """Codes, scales and biases, each `[batch, heads, size, ...]` with tokens last; or nothing."""
    tail: mx.array
    """The newest tokens, shaped as `head`."""
    hidden: int = 0
    """Tokens at the start of `body` that have left the window while the rest of their group has not."""

    @classmethod
    def like(cls, tokens: mx.array, bits: int, group_size: int, rotated: bool = False) -> "Store":
        nothing = mx.zeros((*tokens.shape[:2], 0, tokens.shape[3]), tokens.dtype)
        return cls(bits, group_size, rotated, nothing, (), nothing)

    @property
    def arrays(self) -> tuple[mx.array, ...]:
        return (self.head, *self.body, self.tail)

    @property
    def packed(self) -> int:
        """The tokens in `body`, hidden ones included."""
        return self.body[1].shape[-1] * self.group_size if self.body else 0

    def __len__(self) -> int:
        return self.head.shape[2] + self.packed - self.hidden + self.tail.shape[2]

    def append(self, tokens: mx.array, to_head: int) -> "Store":
        tokens = tokens.astype(self.tail.dtype)
        if to_head <= 0:
            return replace(self, tail=mx.concatenate([self.tail, tokens], axis=2))
        head = mx.concatenate([self.head, tokens[:, :, :to_head]], axis=2)
        return replace(self, head=head, tail=_own(tokens[:, :, to_head:]))

    def pack(self, recent: int) -> "Store":
        """Quantize every whole group that is older than the newest `recent` tokens."""
        count = (self.tail.shape[2] - recent) // self.group_size * self.group_size
        if count <= 0 or self.bits == FLOAT_BITS:
            return self
        tokens = self._rotate(self.tail[:, :, :count]).astype(self.tail.dtype)
        body = mx.quantize(tokens.swapaxes(2, 3), self.group_size, self.bits)
        if self.body:
            body = [mx.concatenate(pair, axis=3) for pair in zip(self.body, body, strict=True)]
        return replace(self, body=tuple(body), tail=_own(self.tail[:, :, count:]))

    def evict(self, count: int, keep: int) -> "Store":
        """Drop the oldest `count` tokens after the first `keep`, which are all in `head`."""
        head, body, tail = self.head, self.body, self.tail
        if from_head := min(count, head.shape[2] - keep):
            head = mx.concatenate([head[:, :, :keep], head[:, :, keep + from_head :]], axis=2)
        hidden = self.hidden + count - from_head
        if hidden >= self.packed:
            return replace(self, head=head, body=(), tail=_own(tail[:, :, hidden - self.packed :]), hidden=0)
        if dropped := hidden - hidden % self.group_size:
            body = tuple(map(_own, self._groups(dropped, self.packed)))
        return replace(self, head=head, body=body, hidden=hidden - dropped)

    def cut(self, length: int) -> "Store":
        """The first `length` tokens. What remains of a group that is cut goes back to floats."""
        end = max(0, length - self.head.shape[2]) + self.hidden
        if end >= self.packed:
            tail = _own(self.tail[:, :, : end - self.packed])
            return replace(self, head=self.head[:, :, :length], tail=tail)
        whole = end - end % self.group_size
        tail = _own(self._restore(whole, whole + self.group_size)[:, :, : end - whole])
        if not whole:
            return replace(
                self, head=self.head[:, :, :length], body=(), tail=tail[:, :, self.hidden :], hidden=0
            )
        return replace(self, body=tuple(map(_own, self._groups(0, whole))), tail=tail)

    def select(self, rows: mx.array) -> "Store":
        body = tuple(part[rows] for part in self.body)
        return replace(self, head=self.head[rows], body=body, tail=self.tail[rows])

    def floats(self) -> mx.array:
        """Every token, `[batch, heads, tokens, size]`."""
        body = [self._restore(0, self.packed)[:, :, self.hidden :]] if self.body else []
        return mx.concatenate([self.head, *body, self.tail], axis=2)

    def scores(self, queries: mx.array) -> mx.array:
        """`[batch, heads, rows, size]` times every token: `[batch, heads, rows, tokens]`."""
        parts = [queries @ self.head.swapaxes(2, 3)] if self.head.size else []
        rotated = self._rotate(queries)
        if self.body and backend() == "metal":
            parts.append(self._multiply(rotated, transpose=False)[..., self.hidden :])
        else:
            for span in self._spans():
                parts.append(rotated @ span.swapaxes(2, 3))
                mx.eval(parts[-1])
        if self.tail.size:
            parts.append(queries @ self.tail.swapaxes(2, 3))
        return mx.concatenate(parts, axis=3)

    def mix(self, weights: mx.array) -> mx.array:
        """The tokens summed under weights `[batch, heads, rows, tokens]`: `[batch, heads, rows, size]`."""
        start, end = self.head.shape[2], len(self) - self.tail.shape[2]
        total = weights[..., :start] @ self.head + weights[..., end:] @ self.tail
        if self.body and backend() == "metal":
            padded = mx.pad(weights[..., start:end], [(0, 0)] * 3 + [(self.hidden, 0)])
            return total + self._rotate(self._multiply(padded, transpose=True))
        for span in self._spans():
            total += self._rotate(weights[..., start : start + span.shape[2]] @ span)
            start += span.shape[2]
            mx.eval(total)
        return total

    def _multiply(self, rows: mx.array, transpose: bool) -> mx.array:
        return mx.quantized_matmul(
            rows, *self.body, transpose=transpose, group_size=self.group_size, bits=self.bits
        )

    def _spans(self) -> Iterator[mx.array]:
        """The body in floats, piece by piece. Callers evaluate as they go, so that one piece is held."""
        for start in range(0, self.packed, _SPAN):
            span = self._expand(self._for_expansion(start, start + _SPAN))
            yield span.swapaxes(2, 3)[:, :, 0 if start else self.hidden :]

    def _expand(self, parts: tuple[mx.array, ...]) -> mx.array:
        if backend() != "cpu":
            return mx.dequantize(*parts, self.group_size, self.bits)
        codes, scales, biases = map(np.ascontiguousarray, parts)
        tokens = scales.shape[3] * self.group_size
        span = np.empty((*scales.shape[:3], tokens), np.float32)
        expand_packed((codes, scales, biases), self.group_size, self.bits, span)
        return mx.array(span)

    def _groups(self, start: int, end: int) -> tuple[mx.array, ...]:
        codes, scales, biases = self.body
        groups = slice(start // self.group_size, end // self.group_size)
        words = slice(start * self.bits // 32, end * self.bits // 32)
        return codes[..., words], scales[..., groups], biases[..., groups]

    def _rotate(self, x: mx.array) -> mx.array:
        """Its own inverse. It works in blocks of a power of two, so that any head size will do."""
        if not self.rotated:
            return x
        blocks = mx.unflatten(x.astype(mx.float32), -1, (-1, math.gcd(x.shape[-1], 256)))
        return mx.hadamard_transform(blocks).flatten(-2)

    def _restore(self, start: int, end: int) -> mx.array:
        tokens = mx.dequantize(*self._for_expansion(start, end), self.group_size, self.bits).swapaxes(2, 3)
        return self._rotate(tokens).astype(self.tail.dtype)

    def _for_expansion(self, start: int, end: int) -> tuple[mx.array, ...]:
        codes, scales, biases = self._groups(start, end)
        return codes, scales.astype(mx.float32), biases.astype(mx.float32)


def backend() -> str:
    """Only Metal multiplies packed codes: that is slow on a CPU, and CUDA lacks some of a cache's shapes."""
    return "cpu" if mx.default_device() == mx.cpu else "metal" if mx.metal.is_available() else "cuda"


def _own(part: mx.array) -> mx.array:
    """A slice keeps the whole of its parent in memory, and this copy does not."""
    return mx.contiguous(part) if part.size else mx.zeros(part.shape, part.dtype)
