"""One layer's keys, or its values: a few in floats, and the rest quantized in groups of tokens."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial

import mlx.core as mx
import numpy as np

from mlx_assay.devices.mlx_gpu import draw, mlx_check, uses_gpu
from mlx_assay.devices.trust import SelfCheck, passes, require_as_exact, require_close
from mlx_assay.kernels import expand_packed
from mlx_assay.quantize.kv.setting import FLOAT_BITS

# How many tokens are expanded to floats at a time, on a CPU, where `quantized_matmul` is slow.
_SPAN = 512
# Products are in float32, and TF32 would be past this.
_TOLERANCE = 1e-4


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

    @property
    def way(self) -> str:
        """The first of `gpu_ways` that passes its check. Failing those, the CPU rounds and expands."""
        if not uses_gpu():
            return backend()
        form = (self.bits, self.group_size, self.tail.shape[3], self.tail.dtype, self.rotated)
        return next((way for way in gpu_ways() if passes(way_check(way, *form))), "cpu")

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
        with self._device():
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
        if self.body and self.way == "metal":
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
        if self.body and self.way == "metal":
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
        if self.way != "cpu":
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
        with self._device():
            return mx.hadamard_transform(blocks).flatten(-2)

    def _restore(self, start: int, end: int) -> mx.array:
        with self._device():
            tokens = mx.dequantize(*self._for_expansion(start, end), self.group_size, self.bits)
        return self._rotate(tokens.swapaxes(2, 3)).astype(self.tail.dtype)

    def _device(self) -> AbstractContextManager[None]:
        return mx.stream(mx.cpu) if uses_gpu() and self.way == "cpu" else nullcontext()

    def _for_expansion(self, start: int, end: int) -> tuple[mx.array, ...]:
        codes, scales, biases = self._groups(start, end)
        return codes, scales.astype(mx.float32), biases.astype(mx.float32)


def backend() -> str:
    """Only Metal multiplies packed codes: that is slow on a CPU, and CUDA lacks some of a cache's shapes."""
    return "cpu" if mx.default_device() == mx.cpu else "metal" if mx.metal.is_available() else "cuda"


def gpu_ways() -> tuple[str, ...]:
    """Metal's way is to multiply packed codes. CUDA's is to expand them, which Metal can do too."""
    return ("metal", "cuda") if backend() == "metal" else ("cuda",)


@cache
def way_check(way: str, bits: int, group_size: int, size: int, dtype: mx.Dtype, rotated: bool) -> SelfCheck:
    name = str(dtype).rpartition(".")[2]
    work = f"a {bits}/{group_size} KV cache with {'rotated ' * rotated}{name} heads of {size}"
    run = partial(_check_way, way, bits, group_size, size, dtype, rotated)
    if way == "metal":
        return mlx_check(f"multiplying {work}", run, "is done on expanded tokens")
    return mlx_check(f"rounding and expanding {work}", run)


@dataclass(frozen=True)
class _FixedWay(Store):
    """For the check, which must not wait for its own outcome."""

    way: str = "cpu"

    @classmethod
    def of(cls, store: Store, way: str) -> Store:
        return replace(cls(**vars(store)), way=way)


def _check_way(way: str, bits: int, group_size: int, size: int, dtype: mx.Dtype, rotated: bool) -> None:
    """MLX chooses a kernel by the numbers of rows, of heads and of tokens, so each is tried at several.

    One group of tokens is a case of its own on an H100, and over 1,024 tokens are one on Metal.
    """
    for batch, heads, groups in ((1, 2, 1), (1, 1, 3), (2, 2, 2), (1, 2, 1088 // group_size + 1)):
        tokens = draw(batch, heads, groups * group_size + 9, size)
        stores = []
        for each_way, device in ((way, mx.gpu), ("cpu", mx.cpu)):
            with mx.stream(device):
                store = _FixedWay.of(Store.like(tokens.astype(dtype), bits, group_size, rotated), each_way)
                store = store.append(tokens[:, :, :4], 4).append(tokens[:, :, 4:], 0).pack(2)
                stores.append((store, np.array(store.floats() - tokens)))
        (store, errors), (_, usual) = stores
        require_as_exact("a round trip", errors, usual)
        _check_products(store, (1, 3, 8, 40))
        if groups > 1:
            # A window has slid past a whole group and a part of the next.
            _check_products(store.evict(group_size + 5, 4), (2,))


def _check_products(store: Store, row_counts: tuple[int, ...]) -> None:
    batch, heads, _, size = store.tail.shape
    on_cpu = _FixedWay.of(store, "cpu")
    for rows in row_counts:
        queries, weights = draw(batch, heads, rows, size), draw(batch, heads, rows, len(store))
        found = np.array(store.scores(queries)), np.array(store.mix(weights))
        with mx.stream(mx.cpu):
            expected = np.array(on_cpu.scores(queries)), np.array(on_cpu.mix(weights))
        for what, ours, theirs in zip(("keys", "values"), found, expected, strict=True):
            require_close(f"the product of {rows} rows with {len(store)} {what}", ours, theirs, _TOLERANCE)


def _own(part: mx.array) -> mx.array:
    """A slice keeps the whole of its parent in memory, and this copy does not."""
    return mx.contiguous(part) if part.size else mx.zeros(part.shape, part.dtype)
