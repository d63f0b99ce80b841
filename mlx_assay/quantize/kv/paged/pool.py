"""The pages of one layer's keys, or of its values."""

from dataclasses import replace

import mlx.core as mx

from mlx_assay.quantize.kv.paged.tables import FLOATS, PACKED, PAGE, Move
from mlx_assay.quantize.kv.setting import FLOAT_BITS
from mlx_assay.quantize.kv.store import Store


class Pool:
    """A slot that no table names holds stale tokens, which attention masks."""

    def __init__(self, empty: Store) -> None:
        self.empty = empty
        """It gives the width, the dtype and the head's shape, and does the arithmetic of packed pages."""
        _, self.heads, _, self.size = empty.tail.shape
        self.pages: list[list[mx.array]] = [
            [mx.zeros((1, self.heads, PAGE, self.size), empty.tail.dtype)],
            [],
        ]
        """Floats `[slots, heads, PAGE, size]`, then each of a `Store`'s body, `[slots, heads, size, ...]`.

        A side at 16 bits whose other side is quantized has its floats in the place of that body.
        """

    @property
    def arrays(self) -> list[mx.array]:
        return [*self.pages[FLOATS], *self.pages[PACKED]]

    def apply(self, move: Move) -> None:
        moved = [] if move.sources is None else self._converted(move.source_kind, move.sources, move.kind)
        if move.kept is not None:
            self.pages[move.kind] = [_resized(part, move.kept) for part in self.pages[move.kind] or moved]
        for part, pages in zip(self.pages[move.kind], moved, strict=False):
            part[move.targets] = pages

    def write(self, slots: mx.array, places: mx.array, tokens: mx.array) -> None:
        """`[tokens, heads, size]`, each to a place in a page of floats."""
        self.pages[FLOATS][0][slots, :, places] = tokens.astype(self.empty.tail.dtype)

    def write_packed(self, slots: mx.array, store: Store) -> None:
        """The first groups of one row's store, each to a packed page."""
        for part, body in zip(self.pages[PACKED], store.body, strict=False):
            groups = mx.unflatten(body[0], 2, (-1, part.shape[3])).transpose(2, 0, 1, 3)
            part[slots[: len(groups)]] = groups[: len(slots)]

    def floats(self, slots: mx.array) -> mx.array:
        """Pages of floats `[rows, pages]` to their tokens, `[rows, heads, tokens, size]`."""
        return self.pages[FLOATS][0][slots[:, None], mx.arange(self.heads)[:, None]].flatten(2, 3)

    def packed(self, slots: mx.array) -> Store:
        """Packed pages `[rows, pages]`, joined along their tokens and still packed."""
        body = tuple(part[slots].transpose(0, 2, 3, 1, 4).flatten(3) for part in self.pages[PACKED])
        store = self._nothing(len(slots))
        if self.empty.bits == FLOAT_BITS:
            return replace(store, tail=body[0].swapaxes(2, 3))
        return replace(store, body=body)

    def _converted(self, source_kind: int, sources: mx.array, kind: int) -> list[mx.array]:
        if source_kind == kind:
            return [part[sources] for part in self.pages[kind]]
        if kind == FLOATS:
            tokens = self.packed(sources[:, None]).floats()
            return [mx.unflatten(tokens, 2, (-1, PAGE)).swapaxes(1, 2).flatten(0, 1)]
        store = replace(self._nothing(len(sources)), tail=self.floats(sources)).pack(0)
        return list(store.body) or [store.tail.swapaxes(2, 3)]

    def _nothing(self, rows: int) -> Store:
        nothing = mx.zeros((rows, self.heads, 0, self.size), self.empty.tail.dtype)
        return replace(self.empty, head=nothing, tail=nothing)


def _resized(pages: mx.array, kept: mx.array) -> mx.array:
    return pages[kept] if len(pages) else mx.zeros((len(kept), *pages.shape[1:]), pages.dtype)
