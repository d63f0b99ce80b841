"""Page tables: which slot of a pool holds which tokens of which sequence.

Tables are values. A change gives new tables, with the `moves` that bring a pool in step with them. Layers
that are paged alike start from the same tables, so the first of them works out a change for them all.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import mlx.core as mx
import numpy as np

PAGE = 16
"""The tokens in a page of floats. A packed page is one quantization group, which is several of these."""
FLOATS, PACKED = 0, 1
ABSENT = -1
# A pool that grows takes this share more than it needs. One that is a third empty shrinks.
_SPARE, _TOO_LARGE = 1 / 32, 1.5


class Paging(NamedTuple):
    window: int | None = None
    group: int = 0
    """The tokens in a packed page, or 0 if all stay in floats. The other fields are a `Setting`'s."""
    first: int = 0
    recent: int = 0
    start: int = 0

    def span(self, kind: int) -> int:
        return self.group if kind == PACKED else PAGE

    def begins(self, kind: int, pages: Any) -> Any:
        """The position of each page's first token. Pages of both kinds begin where the `first` tokens end."""
        return self.first + pages * self.group if kind == PACKED else pages * PAGE - -self.first % PAGE

    def page_of(self, positions: Any) -> Any:
        """Among the pages of floats."""
        return (positions + -self.first % PAGE) // PAGE

    def pages_of(self, groups: np.ndarray) -> np.ndarray:
        """The pages of floats that each group covers, `[groups, pages]`."""
        return self.page_of(self.begins(PACKED, groups))[:, None] + np.arange(self.group // PAGE)


class Move(NamedTuple):
    """Read the sources, resize the pages of one kind, and then write to its targets."""

    kind: int
    kept: mx.array | None
    """The old slot of each slot in the resized pool, or None if its size stays."""
    source_kind: int = FLOATS
    sources: mx.array | None = None
    targets: mx.array | None = None


def _once(change: Callable[..., "Tables"]) -> Callable[..., "Tables"]:
    @wraps(change)
    def remembered(tables: "Tables", *arguments: Any) -> "Tables":
        key = (change.__name__, *arguments)
        if (result := tables.successors.get(key)) is None:
            result = tables.successors[key] = change(tables, *arguments)
        return result

    return remembered


def _nothing() -> tuple[np.ndarray, ...]:
    return (np.zeros((1, 0), np.int32),) * 2


@dataclass(frozen=True, eq=False)
class Tables:
    """By default, one empty sequence. A page is free exactly when no table names it, so none can leak."""

    paging: Paging
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    slots: tuple[np.ndarray, ...] = field(default_factory=_nothing)
    """For each kind of page, `[sequences, pages]`: its slot in the pool, or `ABSENT`."""
    capacity: tuple[int, ...] = (1, 0)
    moves: tuple[Move, ...] = ()
    successors: WeakValueDictionary = field(default_factory=WeakValueDictionary, init=False, repr=False)
    plans: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    """For what layers work out from these tables, and can share."""

    def __deepcopy__(self, _: Any) -> "Tables":
        return self

    def references(self, kind: int) -> np.ndarray:
        """How many sequences hold each slot."""
        table = self.slots[kind]
        return np.bincount(table[table != ABSENT], minlength=self.capacity[kind])

    @_once
    def selected(self, sequences: tuple[int, ...]) -> "Tables":
        """Naming a sequence twice forks it, leaving it out frees it, and `ABSENT` is a new one."""
        order = np.array(sequences, np.int64)
        slots = tuple(np.pad(table, [(0, 1), (0, 0)], constant_values=ABSENT)[order] for table in self.slots)
        return replace(self, lengths=np.append(self.lengths, 0)[order], slots=slots, moves=())

    @_once
    def settled(self) -> "Tables":
        """Free what has left the window, and pack what is old enough."""
        draft = _Draft(self)
        draft.settle()
        draft.allocate(FLOATS, 0)
        draft.allocate(PACKED, 0)
        return draft.finished()

    @_once
    def extended(self, counts: tuple[int, ...]) -> "Tables":
        """Settled, and with pages that no other sequence holds for so many more tokens of the first ones."""
        draft = _Draft(self)
        draft.settle()
        draft.extend(np.pad(counts, (0, len(self.lengths) - len(counts))))
        return draft.finished()

    @_once
    def trimmed(self, counts: tuple[int, ...]) -> "Tables":
        """Without the newest tokens of the first sequences. What remains of a cut group is floats again."""
        draft = _Draft(self)
        draft.trim(np.pad(counts, (0, len(self.lengths) - len(counts))))
        return draft.finished()


class _Draft:
    """Tables while they are changed."""

    def __init__(self, tables: Tables) -> None:
        self.paging, self.lengths = tables.paging, tables.lengths
        self.slots, self.capacity = [table.copy() for table in tables.slots], list(tables.capacity)
        self.moves: list[Move] = []

    def finished(self) -> Tables:
        return Tables(self.paging, self.lengths, tuple(self.slots), tuple(self.capacity), tuple(self.moves))

    def settle(self) -> None:
        paging = self.paging
        oldest = self.lengths[:, None] - paging.window if paging.window else 0
        if paging.group:
            self._pack(oldest)
        if paging.window:
            for kind, table in enumerate(self.slots):
                table[self._begins(kind) + paging.span(kind) <= oldest] = ABSENT

    def _pack(self, oldest: np.ndarray | int) -> None:
        paging, lengths = self.paging, self.lengths[:, None]
        self._widen(PACKED, (int(self.lengths.max(initial=0)) - paging.first) // paging.group)
        begins = self._begins(PACKED)
        is_old = (begins + paging.group + paging.recent <= lengths) & (lengths >= paging.start)
        is_in_floats = self.slots[FLOATS][:, paging.page_of(begins)] != ABSENT
        rows, groups = np.nonzero(is_old & is_in_floats & (begins + paging.group > oldest))
        if len(rows):
            cells = (rows[:, None], paging.pages_of(groups))
            # Sequences that share the floats go on to share the packed page.
            sources, which = np.unique(self.slots[FLOATS][cells], axis=0, return_inverse=True)
            self.slots[FLOATS][cells] = ABSENT
            targets = self.allocate(PACKED, len(sources), FLOATS, sources)
            self.slots[PACKED][rows, groups] = targets[which.reshape(-1)]

    def extend(self, counts: np.ndarray) -> None:
        before, self.lengths = self.lengths[:, None], self.lengths + counts
        self._widen(FLOATS, int(self.paging.page_of(self.lengths.max() - 1)) + 1)
        table, begins = self.slots[FLOATS], self._begins(FLOATS)
        written = (counts[:, None] > 0) & (begins + PAGE > before) & (begins < self.lengths[:, None])
        # The last count, which stays 0, is the one that `ABSENT` looks up.
        references = np.bincount(table[table != ABSENT], minlength=self.capacity[FLOATS] + 1)
        shared, new = written & (references[table] > 1), written & (table == ABSENT)
        sources = table[shared]
        table[shared] = ABSENT
        targets = self.allocate(FLOATS, len(sources) + int(new.sum()), FLOATS, sources)
        table[shared], table[new] = targets[: len(sources)], targets[len(sources) :]

    def trim(self, counts: np.ndarray) -> None:
        self.lengths = np.maximum(self.lengths - counts, 0)
        paging, lengths, packed = self.paging, self.lengths[:, None], self.slots[PACKED]
        begins = self._begins(PACKED)
        is_cut = (packed != ABSENT) & (begins + paging.group > lengths)
        rows, groups = np.nonzero(is_cut & (begins < lengths))
        if len(rows):
            sources, which = np.unique(packed[rows, groups], return_inverse=True)
            targets = self.allocate(FLOATS, len(sources) * paging.group // PAGE, PACKED, sources)
            self.slots[FLOATS][rows[:, None], paging.pages_of(groups)] = targets.reshape(len(sources), -1)[
                which
            ]
        packed[is_cut] = ABSENT
        self.slots[FLOATS][np.maximum(self._begins(FLOATS), 0) >= lengths] = ABSENT

    def allocate(
        self, kind: int, count: int, source_kind: int = FLOATS, sources: np.ndarray | None = None
    ) -> np.ndarray:
        """Free slots, of which the first get what `sources` held. The pool is resized if need be."""
        table, capacity, kept = self.slots[kind], self.capacity[kind], None
        is_held = np.zeros(capacity, bool)
        is_held[table[table != ABSENT]] = True
        held = np.flatnonzero(is_held)
        needed = len(held) + count
        if needed <= capacity <= max(_TOO_LARGE * needed, 1):
            targets = np.flatnonzero(~is_held)[:count]
        else:
            self.capacity[kind] = max(needed + int(_SPARE * needed), 1)
            kept = mx.array(np.pad(held, (0, self.capacity[kind] - len(held))))
            table[table != ABSENT] = np.searchsorted(held, table[table != ABSENT])
            targets = np.arange(len(held), needed)
        if sources is not None and len(sources):
            filled = targets[: len(sources)] if kind == source_kind else targets
            self.moves.append(Move(kind, kept, source_kind, mx.array(sources), mx.array(filled)))
        elif kept is not None:
            self.moves.append(Move(kind, kept))
        return targets

    def _begins(self, kind: int) -> np.ndarray:
        return self.paging.begins(kind, np.arange(self.slots[kind].shape[1]))

    def _widen(self, kind: int, pages: int) -> None:
        if (more := pages - self.slots[kind].shape[1]) > 0:
            self.slots[kind] = np.pad(self.slots[kind], [(0, 0), (0, more)], constant_values=ABSENT)
