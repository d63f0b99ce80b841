"""Attention on pages, which are read in runs of a bounded length.

The rows of a batch are divided into bands. The pages that all of a band's rows hold are read once, and meet
all its queries in one product, as in Hydragen (Juravsky et al., 2024, arXiv:2402.05099).
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_assay.models.attention import Mask, attention_weights
from mlx_assay.quantize.kv.paged.pool import Pool
from mlx_assay.quantize.kv.paged.tables import ABSENT, FLOATS, PACKED, PAGE, Tables

# The tokens, of all its rows together, that a run copies out of the pool.
_RUN_TOKENS = 4096
# A band of their own costs rows a few more operations, which must save the reading of this many tokens.
_WORTH_SHARING = 256
_QUERIES_AT_ONCE = 256


class Run(NamedTuple):
    kind: int
    slots: mx.array
    """`[rows, pages]`, or `[1, pages]` for pages that the band's rows share."""
    tokens: slice
    """Its place among the band's tokens."""


class Band(NamedTuple):
    rows: mx.array
    runs: list[Run]
    columns: mx.array
    """`[rows, tokens]`: each token's column in the model's mask, or a negative number if it has none."""


class Reading:
    """How one call of a model writes and reads its pages. Every layer with these tables uses it.

    The model sees a left-padded batch: `earlier + count` columns, with each row's newest token in the last.
    """

    def __init__(self, tables: Tables, counts: tuple[int, ...], count: int, earlier: int) -> None:
        """Of the call's `count` tokens, the last `counts` of each row are not padding."""
        self.paging, self.count, self.earlier = tables.paging, count, earlier
        self.slots = [table[: len(counts)] for table in tables.slots]
        self.lengths = tables.lengths[: len(counts), None]
        self._is_real = np.arange(count) >= count - np.array(counts)[:, None]
        self._masks: list[tuple[Mask, mx.Dtype, list[mx.array]]] = []

    @classmethod
    def of(cls, tables: Tables, counts: tuple[int, ...], count: int, earlier: int) -> "Reading":
        if (key := (counts, count, earlier)) not in tables.plans:
            tables.plans[key] = cls(tables, *key)
        return tables.plans[key]

    @cached_property
    def real(self) -> mx.array | None:
        """`[rows, 1, count, 1]`, or None if the call has no padding."""
        return None if self._is_real.all() else mx.array(self._is_real[:, None, :, None])

    def write(self, pool: Pool, tokens: mx.array) -> None:
        """The call's `[rows, heads, count, size]`, without its padding."""
        if self._is_real.any():
            rows, indices, slots, places = self._written
            is_whole = self.real is None
            pool.write(
                slots, places, tokens.swapaxes(1, 2).flatten(0, 1) if is_whole else tokens[rows, :, indices]
            )

    @cached_property
    def _written(self) -> tuple[mx.array, ...]:
        """For each of the call's real tokens: its row and index in the call, and its slot and place."""
        rows, tokens = np.nonzero(self._is_real)
        positions = self.lengths[rows, 0] - self.count + tokens
        return tuple(map(mx.array, (rows, tokens, *self._in_floats(rows, positions))))

    @cached_property
    def by_column(self) -> tuple[mx.array, ...]:
        """For every column `[rows, 1, columns]`: the slot and place of its floats, and whether it is packed.

        Then each row's packed pages `[rows, pages]`, and each column's place among their tokens.
        """
        positions = np.maximum(self.lengths - np.arange(self.earlier + self.count, 0, -1), 0)
        slots, places = self._in_floats(np.arange(len(positions))[:, None], positions)
        is_held = self.slots[PACKED] != ABSENT
        # A row's packed pages follow on, from the oldest that is in its window.
        oldest = np.pad(is_held, [(0, 0), (0, 1)]).argmax(1)[:, None]
        packed = _compacted(self.slots[PACKED])[0]
        among = positions - self.paging.begins(PACKED, oldest)
        among = among.clip(0, max(packed.shape[1] * self.paging.group - 1, 0))
        columns = (slots.clip(0), places, slots == ABSENT, among)
        return (*(mx.array(array[:, None]) for array in columns), mx.array(packed.clip(0)))

    @cached_property
    def bands(self) -> list[Band]:
        return [self._band(rows, shared) for rows, shared in self._grouped_rows()]

    @cached_property
    def order(self) -> mx.array:
        """Where each row is among the rows of the bands."""
        return mx.argsort(mx.concatenate([band.rows for band in self.bands]))

    @cached_property
    def is_long(self) -> bool:
        """If so, each run is evaluated before the next is read, so that they are never all in memory."""
        runs = (run for band in self.bands for run in band.runs)
        return sum(run.slots.size * self.paging.span(run.kind) for run in runs) > 2 * _RUN_TOKENS

    def masks(self, mask: Mask, dtype: mx.Dtype) -> list[mx.array]:
        """The model's mask as a term to add for each band, `[rows, heads or 1, count or 1, tokens]`."""
        for known, known_dtype, masks in self._masks:
            if known is mask and known_dtype == dtype:
                return masks
        masks = [self._mask(band, mask).astype(dtype) for band in self.bands]
        # Some models make a mask for each layer.
        self._masks = [*self._masks[-1:], (mask, dtype, masks)]
        return masks

    def _mask(self, band: Band, mask: Mask) -> mx.array:
        columns = band.columns[:, None, None]
        visible, term = columns >= 0, mx.array(0.0)
        if isinstance(mask, str):
            visible &= columns <= mx.arange(self.earlier, self.earlier + self.count)[:, None]
        elif mask is not None:
            own = mask.reshape(*[1] * (4 - mask.ndim), *mask.shape)
            own = own[band.rows] if len(own) > 1 else own
            own = mx.take_along_axis(own, mx.clip(columns, 0, own.shape[3] - 1), axis=3)
            visible, term = (visible & own, term) if own.dtype == mx.bool_ else (visible, own)
        return mx.where(visible, term, -mx.inf)

    def _in_floats(self, rows: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pages = self.paging.page_of(positions)
        table = np.pad(self.slots[FLOATS], [(0, 0), (0, 1)], constant_values=ABSENT)
        return table[rows, pages], positions - self.paging.begins(FLOATS, pages)

    def _grouped_rows(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each band's rows, and which pages they share, as a mask over both tables side by side."""
        cells = np.concatenate(self.slots, axis=1)
        spans = np.repeat([PAGE, self.paging.group], [table.shape[1] for table in self.slots])
        rest, loners = np.arange(len(cells)), []
        while len(rest):
            same = (cells[rest] == cells[rest[0]]) & (cells[rest[0]] != ABSENT)
            in_common = same @ spans
            closest = np.argsort(-in_common, kind="stable")
            saved = in_common[closest] * np.arange(len(rest))
            taken = closest[: saved.argmax() + 1] if saved.max() >= _WORTH_SHARING else closest[:1]
            if len(taken) > 1:
                yield from self._of_like_length(rest[taken], same[taken].all(0), cells, spans)
            else:
                loners.append(rest[0])
            rest = np.delete(rest, taken)
        yield from self._of_like_length(np.array(loners, np.int64), np.zeros(len(spans), bool), cells, spans)

    @staticmethod
    def _of_like_length(
        rows: np.ndarray, shared: np.ndarray, cells: np.ndarray, spans: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A band's rows are padded to its longest, so it takes no more of them than fill one run."""
        own = ((cells[rows] != ABSENT) & ~shared) @ spans
        order = np.argsort(-own, kind="stable")
        while len(order):
            count = max(1, _RUN_TOKENS // max(own[order[0]], 1))
            yield np.sort(rows[order[:count]]), shared
            order = order[count:]

    def _band(self, rows: np.ndarray, shared: np.ndarray) -> Band:
        runs: list[Run] = []
        columns, lengths, start = [], self.lengths[rows], 0
        for kind, is_shared in enumerate(np.split(shared, [self.slots[FLOATS].shape[1]])):
            table, span = self.slots[kind][rows], self.paging.span(kind)
            for part in (np.where(is_shared, table[:1], ABSENT), np.where(is_shared, ABSENT, table)):
                slots, pages = _compacted(part)
                if not slots.size:
                    continue
                positions = self.paging.begins(kind, pages)[..., None] + np.arange(span)
                positions = np.where(slots[..., None] == ABSENT, -1, positions).reshape(len(slots), -1)
                is_token = (positions >= 0) & (positions < lengths)
                columns.append(np.where(is_token, positions - lengths + self.earlier + self.count, -1))
                step = max(1, _RUN_TOKENS // (len(slots) * span))
                for run in np.split(slots.clip(0), range(step, slots.shape[1], step), axis=1):
                    runs.append(Run(kind, mx.array(run), slice(start, start := start + run.shape[1] * span)))
        every = np.concatenate(columns, axis=1) if columns else np.zeros((len(rows), 0))
        return Band(mx.array(rows), runs, mx.array(every.astype(np.int32)))


def _compacted(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's slots without the gaps, and their pages. A shorter row ends in `ABSENT`."""
    is_absent = table == ABSENT
    pages = np.argsort(is_absent, axis=1, kind="stable")[:, : (~is_absent).sum(1).max()]
    return np.take_along_axis(table, pages, axis=1), pages


class Pages(NamedTuple):
    """A batch's keys, or its values."""

    pool: Pool
    reading: Reading

    def floats(self) -> mx.array:
        """`[rows, heads, columns, size]`, for a model that attends by itself. Padding is any token."""
        slots, places, is_packed, among, packed = self.reading.by_column
        heads = mx.arange(self.pool.heads)[:, None]
        floats = self.pool.pages[FLOATS][0][slots, heads, places]
        if not packed.size:
            return floats
        restored = self.pool.packed(packed).floats()[mx.arange(len(packed))[:, None, None], heads, among]
        return mx.where(is_packed[..., None], restored, floats)


def attend_pages(
    queries: mx.array,
    keys: Pages,
    values: Pages,
    *,
    scale: float,
    mask: Mask = None,
    sinks: mx.array | None = None,
) -> mx.array:
    """Queries `[rows, heads, count, size]` to their outputs. A query that is padding gives zeros."""
    reading, outputs = keys.reading, []
    for band, term in zip(reading.bands, reading.masks(mask, queries.dtype), strict=True):
        own = queries[band.rows] if len(reading.bands) > 1 else queries
        outputs.append(_attend_band(own, keys, values, band.runs, scale, term, sinks))
        if reading.is_long:
            mx.eval(outputs[-1])
    output = mx.concatenate(outputs)[reading.order] if len(outputs) > 1 else outputs[0]
    return output if reading.real is None else mx.where(reading.real, output, 0)


def _attend_band(
    queries: mx.array,
    keys: Pages,
    values: Pages,
    runs: list[Run],
    scale: float,
    mask: mx.array,
    sinks: mx.array | None,
) -> mx.array:
    rows, _, count, _ = queries.shape
    match runs:
        case []:
            return mx.zeros((*queries.shape[:3], values.pool.size), queries.dtype)
        case [Run(kind, slots)] if kind == FLOATS and len(slots) == rows:
            floats = (side.pool.floats(slots).astype(queries.dtype) for side in (keys, values))
            return mx.fast.scaled_dot_product_attention(queries, *floats, scale=scale, mask=mask, sinks=sinks)
    # Float32, as in the fused kernel: outlier channels give scores that 16 bits round badly or overflow.
    scaled, step, outputs = queries.astype(mx.float32) * scale, max(1, _QUERIES_AT_ONCE // rows), []
    for start in range(0, count, step):
        block = (..., slice(start, start + step), slice(None))
        scores = mx.concatenate([_product(scaled[block], keys, run, is_scores=True) for run in runs], axis=3)
        weights = attention_weights(scores + (mask[block] if mask.shape[2] > 1 else mask), sinks)
        first, *others = (_product(weights[..., run.tokens], values, run, is_scores=False) for run in runs)
        outputs.append(sum(others, first))
        if count > step:
            mx.eval(outputs[-1])
    return mx.concatenate(outputs, axis=2).astype(queries.dtype)


def _product(x: mx.array, side: Pages, run: Run, *, is_scores: bool) -> mx.array:
    """`[rows, heads, count, size]` to scores `[rows, heads, count, tokens]`, or such weights to outputs."""
    (rows, heads, count, width), pool, copies = x.shape, side.pool, len(run.slots)
    # All the queries that meet one head of a page become rows of one product, so no key is repeated.
    x = x.reshape(copies, rows // copies, pool.heads, -1, width).swapaxes(1, 2).flatten(2, 3)
    if run.kind == PACKED:
        store = pool.packed(run.slots)
        product = store.scores(x) if is_scores else store.mix(x)
    else:
        tokens = pool.floats(run.slots)
        product = x @ (tokens.swapaxes(2, 3) if is_scores else tokens)
    if side.reading.is_long:
        mx.eval(product)
    return mx.unflatten(product, 2, (rows // copies, -1)).swapaxes(1, 2).reshape(rows, heads, count, -1)
