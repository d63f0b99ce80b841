"""Named sequences on one model's pages, and a trial of what batches that model can take."""

import traceback
from collections.abc import Hashable, Mapping, Sequence
from enum import IntEnum
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.errors import CheckFailed
from mlx_assay.log import logger
from mlx_assay.models.decoder import own_rope
from mlx_assay.quantize.kv.decoding.single import (
    PREFILL_TOKENS,
    choose_rope,
    next_logits,
    prefill,
    read_into,
    require_finite,
)
from mlx_assay.quantize.kv.layers import is_pageable, kind, leaves, make_cache, paged_cache
from mlx_assay.quantize.kv.paged.tables import ABSENT
from mlx_assay.quantize.kv.setting import Setting

# The tokens, of all its rows together, that one call reads.
_CALL_TOKENS = 2048
# Of the logits' spread. It is above rounding, and a false alarm costs only speed.
_TOLERANCE, _FLOAT32_TOLERANCE = 0.05, 0.002


class Batching(IntEnum):
    """What a model's definition takes. Each includes those before it."""

    NONE = 0
    EQUAL = 1
    """Pages, with rows of one length."""
    RAGGED = 2
    """Rows of different lengths, which each get as many new tokens."""
    PADDED = 3


class Sequences:
    """Any of them can make up the next call's batch. Forking copies a page table, and no page."""

    def __init__(self, model: nn.Module, setting: Setting | None, batching: Batching) -> None:
        self.model, self.batching = model, batching
        self.cache = paged_cache(model, setting)
        self.lengths: dict[Hashable, int] = {}
        self._paged = [layer for layer in leaves(self.cache) if kind(layer) == "PagedCache"]
        self._recurrent = [layer for layer in leaves(self.cache) if kind(layer) == "ArraysCache"]
        self._tables: dict[Hashable, int] = {}
        self._rope_sets: dict[Hashable, int] = {}
        self._batch: list[Hashable] = []
        self._states: dict[Hashable, list[list[mx.array | None]]] = {}
        """The recurrent states of the sequences that are not in the batch."""

    def start(self, name: Hashable, rope_set: int = 0) -> None:
        self._tables[name], self.lengths[name], self._rope_sets[name] = ABSENT, 0, rope_set
        self._states[name] = [[None] * len(layer.cache) for layer in self._recurrent]

    def fork(self, name: Hashable, parent: Hashable) -> None:
        for column in (self._tables, self.lengths, self._rope_sets):
            column[name] = column[parent]
        self._states[name] = self._state_of(parent)

    def free(self, name: Hashable) -> None:
        """Its pages go back to the pool at the next call."""
        del self._tables[name], self.lengths[name], self._rope_sets[name]
        self._states.pop(name, None)

    def read(self, tokens: Mapping[Any, Sequence[int]], **media: mx.array) -> None:
        """Add tokens to sequences, in few calls and with little padding. `media` is for a single one."""
        left = {name: ids for name, ids in tokens.items() if ids}
        while left:
            sizes = {name: len(ids) if media else min(len(ids), PREFILL_TOKENS) for name, ids in left.items()}
            widest = max(sizes, key=sizes.__getitem__)
            width = sizes[widest]
            fewest = width - max(4, width // 8) if self.batching == Batching.PADDED else width
            names = [name for name in left if sizes[name] >= fewest and self.can_join(name, widest)]
            call = {name: left[name][:width] for name in names[: max(1, _CALL_TOKENS // width)]}
            read_into(self.model, self._arranged(call), self.cache, **media)
            left = {name: ids[len(call.get(name, ())) :] for name, ids in left.items()}
            left = {name: ids for name, ids in left.items() if ids}

    def step(self, tokens: Mapping[Any, int]) -> mx.array:
        """Add a token to each. The result is their next tokens' logits, `[rows, vocabulary]`."""
        ids = self._arranged({name: [token] for name, token in tokens.items()})
        return require_finite(next_logits(self.model, ids, self.cache))

    def can_join(self, name: Hashable, other: Hashable) -> bool:
        if self.batching >= Batching.RAGGED:
            # A recurrent layer may treat the start of a sequence apart.
            return not self._recurrent or bool(self.lengths[name]) == bool(self.lengths[other])
        return self.lengths[name] == self.lengths[other]

    @property
    def nbytes(self) -> int:
        waiting = (slot for layers in self._states.values() for slots in layers for slot in slots)
        return sum(layer.nbytes for layer in self.cache) + sum(s.nbytes for s in waiting if s is not None)

    def _arranged(self, call: Mapping[Hashable, Sequence[int]]) -> mx.array:
        """Make these sequences the batch, and give their left-padded ids. Any id will do as padding."""
        names, width = list(call), max(map(len, call.values()))
        order = names + [name for name in self._tables if name not in call]
        sources, padding = [self._tables[name] for name in order], [width - len(ids) for ids in call.values()]
        for layer in self._paged:
            layer.select(sources, padding)
        if names != self._batch:
            states = {name: self._state_of(name) for name in order}
            for index, layer in enumerate(self._recurrent):
                by_slot = zip(*(states[name][index] for name in names), strict=True)
                layer.cache = [
                    None if any(row is None for row in rows) else mx.concatenate(list(rows))
                    for rows in by_slot
                ]
            self._states = {name: states[name] for name in order[len(names) :]}
        for name, ids in call.items():
            self._states.pop(name, None)
            self.lengths[name] += len(ids)
        self._batch, self._tables = names, {name: index for index, name in enumerate(order)}
        choose_rope(self.cache, [self._rope_sets[name] for name in names])
        # With this, a vision model would go on from the positions of the last call's rows.
        vars(self.cache[0]).pop("carried", None)
        return mx.array([[0] * count + list(ids) for count, ids in zip(padding, call.values(), strict=True)])

    def _state_of(self, name: Hashable) -> list[list[Any]]:
        if name in self._states:
            return self._states[name]
        rows = slice(row := self._batch.index(name), row + 1)
        return [[None if slot is None else slot[rows] for slot in layer.cache] for layer in self._recurrent]


def batching_of(model: nn.Module, most: Batching = Batching.PADDED) -> Batching:
    """Some stock definitions fail on a batch or mix its rows, so a few tokens try each kind first."""
    if own_rope(model):
        return most
    plain = make_cache(model)
    if not is_pageable(plain):
        return Batching.NONE
    # Padding would come between a shared prefix and the rest, and a recurrent layer would take it in.
    if any(kind(layer) == "ArraysCache" for layer in leaves(plain)):
        most = min(most, Batching.RAGGED)
    alone: dict[tuple[int, ...], mx.array] = {}
    for batching in map(Batching, range(most, Batching.NONE, -1)):
        prompts = [
            (10, 11, 12, 13, 14, 15, 16, 17),
            (10, 11, *range(21, 27 if batching == Batching.EQUAL else 23)),
        ]
        for ids in sorted(set(prompts) - alone.keys()):
            alone[ids] = prefill(model, mx.array([ids]), make_cache(model), {})
        if _agrees(
            Sequences(model, None, batching), prompts, mx.concatenate([alone[ids] for ids in prompts])
        ):
            return batching
    return Batching.NONE


def _agrees(sequences: Sequences, prompts: list[tuple[int, ...]], expected: mx.array) -> bool:
    try:
        sequences.start("prefix")
        sequences.read({"prefix": prompts[0][:2]})
        for row in range(len(prompts)):
            sequences.fork(row, "prefix")
        sequences.read({row: ids[2:-1] for row, ids in enumerate(prompts)})
        found = sequences.step({row: ids[-1] for row, ids in enumerate(prompts)})
    except CheckFailed:
        # Padding gives NaN.
        return False
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        # Unless a stock definition was running, the fault is ours.
        if not any(module.startswith(("mlx_lm.", "mlx_vlm.")) for module in modules):
            raise
        logger.debug("The model takes no %s batch:", sequences.batching.name.lower(), exc_info=True)
        return False
    if found.shape != expected.shape:
        return False
    is_exact = mx.default_device() == mx.cpu and all(
        pool.empty.tail.dtype == mx.float32
        for layer in leaves(sequences.cache)
        for pool in getattr(layer, "pools", ())
    )
    # Some models give minus infinity to tokens that they never use.
    found, expected = (mx.where(mx.isfinite(expected), logits, 0) for logits in (found, expected))
    limit = (_FLOAT32_TOLERANCE if is_exact else _TOLERANCE) * expected.std()
    return bool((found - expected).abs().max() <= limit)
