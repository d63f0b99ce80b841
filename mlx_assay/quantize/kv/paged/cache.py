"""One layer's paged cache, which any mlx-lm model can run on as on a left-padded batch."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_assay.models.attention import Mask
from mlx_assay.quantize.kv.attention import Fetched
from mlx_assay.quantize.kv.cache import PackedCache, empty_stores, window_mask
from mlx_assay.quantize.kv.paged.pool import Pool
from mlx_assay.quantize.kv.paged.runs import Pages, Reading, attend_pages
from mlx_assay.quantize.kv.paged.tables import ABSENT, PACKED, Paging, Tables
from mlx_assay.quantize.kv.setting import Setting


def paging_for(setting: Setting, window: int | None) -> Paging:
    if not setting.packs_within(window):
        return Paging(window)
    return Paging(window, setting.group_size, setting.first, setting.recent, setting.start)


class PagedCache:
    """The tables' first sequences are the rows of the batch. Any others wait, and keep their pages.

    Padding takes no memory and enters no quantization group, so each row gives the result it would alone.
    """

    # Some definitions tie these to other arrays, only to order their evaluation.
    keys = values = property(lambda _: mx.zeros(0), lambda *_: None)

    def __init__(self, setting: Setting, tables: Tables) -> None:
        self.setting, self.tables = setting, tables
        self.pools: tuple[Pool, ...] = ()
        """Keys and values, or nothing before the first call."""
        self._pending = np.zeros(len(tables.lengths), np.int64)
        """For each row, how many of its next tokens are padding."""
        self._seen = 0
        """The columns of the batch so far."""
        self._last_call: tuple[tuple[int, ...], int, int] = ((), 0, 0)

    @classmethod
    def of(cls, plain: PackedCache) -> "PagedCache":
        """The same tokens and codes. Not of a quantized window that has slid, whose groups lie elsewhere."""
        window = plain.chunk_size + 1 if plain.chunk_size else plain.window
        paged = cls(plain.setting, Tables(paging_for(plain.setting, window)))
        if plain.stores:
            slid = [(0, 0), (0, 0), (plain.start_position, 0), (0, 0)]
            paged.append(*(mx.pad(store.floats(), slid) for store in plain.stores))
            paged.settle()
            slots = paged.tables.slots[PACKED]
            for pool, store in zip(paged.pools, plain.stores, strict=True):
                pool.write_packed(mx.array(slots[slots != ABSENT]), store)
            mx.eval(paged.state)
        return paged

    def select(self, sequences: Sequence[int], padding: Sequence[int]) -> None:
        """See `Tables.selected`. There is a row for each `padding`, with which its next tokens begin."""
        self.tables, self._pending = self.tables.selected(tuple(sequences)), np.array(padding, np.int64)
        self._seen = max(0, int(self._offsets.max()))

    def filter(self, rows: mx.array) -> None:
        self.tables, self._pending = self.tables.selected(tuple(rows.tolist())), self._pending[rows.tolist()]

    @property
    def offset(self) -> int | mx.array:
        """One number if no row is padded, since some definitions take nothing else."""
        return mx.array(self._offsets) if self._is_padded else self._seen

    @property
    def left_padding(self) -> mx.array:
        return mx.array(self._seen - self._offsets)

    @property
    def start_position(self) -> int:
        return self._seen - self._earlier

    def append(self, keys: mx.array, values: mx.array) -> None:
        """Add `[rows, heads, tokens, size]` of each."""
        if not self.pools:
            self.pools = tuple(map(Pool, empty_stores(self.setting, keys, values)))
        count = keys.shape[2]
        counts = tuple(np.maximum(count - self._pending, 0).tolist())
        self._last_call = (counts, count, self._earlier)
        self._pending, self._seen = np.maximum(self._pending - count, 0), self._seen + count
        self._follow(self.tables.extended(counts))
        for side, tokens in zip(self._sides(), (keys, values), strict=True):
            side.reading.write(side.pool, tokens)

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array, **options: Any) -> mx.array:
        self.append(keys, values)
        return attend_pages(queries, *self._sides(), **options)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        self.append(keys, values)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, ...]:
        return tuple(Fetched.of(side.floats(), side) for side in self._sides())

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> Mask:
        earlier = self._earlier
        window = min(filter(None, (window_size, self.tables.paging.window)), default=None)
        if self._is_padded:
            first = mx.array(np.maximum(earlier - self._offsets, 0)).reshape(-1, 1, 1, 1)
            return window_mask(count, earlier, first, window, 0)
        if return_array or (window and earlier + count > window):
            return window_mask(count, earlier, 0, window, 0)
        return "causal" if count > 1 else None

    def maybe_trim_front(self) -> None:
        """A chunked model asks for this. Its chunk is a window here, which slides by itself."""

    def is_trimmable(self) -> bool:
        return not (window := self.tables.paging.window) or self._offsets.max() <= window

    def trim(self, count: int) -> int:
        """Forget the newest tokens, and say how many. A window that has slid can only forget them all."""
        if count < self._seen and not self.is_trimmable():
            return 0
        count = min(count, self._seen)
        self._pending, self._seen = np.maximum(count - self._offsets, 0), self._seen - count
        self._follow(self.tables.trimmed((count,) * len(self._pending)))
        return count

    def settle(self) -> None:
        self._follow(self.tables.settled())

    def size(self) -> int:
        return self._seen

    def empty(self) -> bool:
        return not self._seen

    @property
    def state(self) -> list[mx.array]:
        """Every array. Evaluating it, as mlx-lm's loops do, frees the floats of the last call."""
        self.settle()
        return [array for pool in self.pools for array in pool.arrays]

    @property
    def nbytes(self) -> int:
        """Of the whole pool, with its free pages."""
        return sum(array.nbytes for array in self.state)

    @property
    def _offsets(self) -> np.ndarray:
        return self.tables.lengths[: len(self._pending)] - self._pending

    @property
    def _is_padded(self) -> bool:
        return bool((self._offsets != self._seen).any())

    @property
    def _earlier(self) -> int:
        """The columns before its own that the next call's mask covers."""
        return min(self._seen, window - 1) if (window := self.tables.paging.window) else self._seen

    def _follow(self, tables: Tables) -> None:
        self.tables = tables
        for pool in self.pools:
            for move in tables.moves:
                pool.apply(move)

    def _sides(self) -> list[Pages]:
        return [Pages(pool, Reading.of(self.tables, *self._last_call)) for pool in self.pools]
