"""One sequence's quantized cache, which any mlx-lm model can run on and a prompt-cache file can hold."""

from typing import Any

import mlx.core as mx

from mlx_assay.models.attention import Mask
from mlx_assay.quantize.kv.attention import Fetched, attend_stores
from mlx_assay.quantize.kv.setting import Setting
from mlx_assay.quantize.kv.store import Store


class PackedCache:
    """One layer's keys and values. It grows, unless it has a sliding `window` or a `chunk_size`.

    The tokens of a call attend to each other in floats, and are quantized before the next call.
    """

    def __init__(
        self, setting: Setting, window: int | None = None, keep: int = 0, chunk_size: int | None = None
    ) -> None:
        self.setting = setting
        self.window = window
        self.keep = keep
        """The first tokens, which stay in the window and count towards it."""
        self.chunk_size = chunk_size
        self.offset = 0
        self.stores: tuple[Store, ...] = ()
        """Keys and values, or nothing before the first call."""

    @property
    def held(self) -> int:
        return len(self.stores[0]) if self.stores else 0

    @property
    def start_position(self) -> int:
        return self.offset - self.held

    def append(self, keys: mx.array, values: mx.array) -> None:
        """Add `[batch, heads, tokens, size]` of each."""
        setting = self.setting
        if not self.stores:
            self.stores = empty_stores(setting, keys, values)
        self.settle()
        if self.window:
            self._evict_to(self.window - 1)
        to_head = max(setting.first, self.keep) - self.offset
        self.stores = (self.stores[0].append(keys, to_head), self.stores[1].append(values, to_head))
        self.offset += keys.shape[2]

    def settle(self) -> None:
        """Quantize what is old enough, and then drop what has left the window.

        In that order, groups lie at the same positions however the tokens were divided into calls.
        """
        if self.offset >= self.setting.start and self.setting.packs_within(self.window):
            self.stores = tuple(store.pack(self.setting.recent) for store in self.stores)
        if self.window:
            self._evict_to(self.window)

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array, **options: Any) -> mx.array:
        self.append(keys, values)
        return attend_stores(queries, self.stores[0], self.stores[1], **options)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        self.append(keys, values)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, ...]:
        return tuple(Fetched.of(store.floats(), store) for store in self.stores)

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> Mask:
        columns = min(self.held, self.window - 1) if self.window else self.held
        window, keep = self.reach(window_size)
        if return_array or (window and columns + count > window):
            return window_mask(count, columns, 0, window, keep)
        return "causal" if count > 1 else None

    def reach(self, window_size: int | None) -> tuple[int | None, int]:
        """The window and its kept tokens, under a model that may ask for a narrower one."""
        narrower = window_size and (not self.window or window_size < self.window)
        return (window_size, 0) if narrower else (self.window, self.keep)

    def maybe_trim_front(self) -> None:
        if self.chunk_size:
            self._evict_to(self.chunk_size)

    def is_trimmable(self) -> bool:
        return not self.window or self.held == self.offset

    def trim(self, count: int) -> int:
        """Forget the newest tokens, and say how many. A window that has slid can only forget them all."""
        if count >= self.offset:
            count, self.offset, self.stores = self.offset, 0, ()
            return count
        count = min(count, self.held) if self.is_trimmable() else 0
        self.stores = tuple(store.cut(len(store) - count) for store in self.stores)
        self.offset -= count
        return count

    def filter(self, rows: mx.array) -> None:
        self.stores = tuple(store.select(rows) for store in self.stores)

    def size(self) -> int:
        return self.held

    def empty(self) -> bool:
        return not self.stores

    @property
    def state(self) -> list[mx.array]:
        """Every array. Evaluating it, as mlx-lm's loops do, frees the floats of the last call."""
        self.settle()
        return [array for store in self.stores for array in store.arrays]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.state)

    def _evict_to(self, length: int) -> None:
        if self.held > length:
            self.stores = tuple(store.evict(len(store) - length, self.keep) for store in self.stores)


def empty_stores(setting: Setting, keys: mx.array, values: mx.array) -> tuple[Store, Store]:
    dtype = getattr(mx, setting.dtype) if setting.dtype else keys.dtype
    return (
        Store.like(keys.astype(dtype), setting.keys[0], setting.group_size, setting.rotate_keys),
        Store.like(values.astype(dtype), setting.values[0], setting.group_size),
    )


def window_mask(count: int, earlier: int, first: int | mx.array, window: int | None, keep: int) -> mx.array:
    """`[..., count, earlier + count]`, where a row's real tokens begin at column `first`."""
    keys, queries = mx.arange(earlier + count), mx.arange(earlier, earlier + count)[:, None]
    visible = (keys <= queries) & (keys >= first)
    return visible & ((queries - keys < window - keep) | (keys < first + keep)) if window else visible
