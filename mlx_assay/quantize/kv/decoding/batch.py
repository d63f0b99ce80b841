"""Decode many prompts at once. A row that ends leaves the batch, and a waiting prompt takes its place.

That is Orca's scheduling by iteration (Yu et al., OSDI 2022). A row joins only if the pool has room for its
longest reply, so no row is ever put out.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import mlx.nn as nn

from mlx_assay.models.decoder import own_rope
from mlx_assay.quantize.kv.decoding.prefixes import Prefix, images_end, shared_prefixes
from mlx_assay.quantize.kv.decoding.request import Decoding, Prompt
from mlx_assay.quantize.kv.decoding.room import room_for
from mlx_assay.quantize.kv.decoding.sequences import Batching, Sequences, batching_of
from mlx_assay.quantize.kv.decoding.single import reply_to
from mlx_assay.quantize.kv.setting import Setting

MOST_ROWS = 64


def greedy_replies(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    limits: Sequence[int],
    stops: Collection[int],
    setting: Setting | None = None,
    advance: Callable[[float], None] = lambda _: None,
) -> list[list[int]]:
    """Each prompt's reply, with its stop token if it met one. `advance(1)` is called as each is finished."""
    how = Decoding(stops, setting, room=room_for(model, setting))
    found = {}
    for index, reply in replies(model, [Prompt(list(ids)) for ids in prompts], limits, how):
        found[index] = reply
        advance(1)
    return [found[index] for index in range(len(prompts))]


def replies(
    model: nn.Module, prompts: Sequence[Prompt], limits: Sequence[int], how: Decoding
) -> Iterator[tuple[int, list[int]]]:
    """Each prompt's index and reply, as it is finished. Prompts and limits are one token or more."""
    rows = [_Row(index, *pair) for index, pair in enumerate(zip(prompts, limits, strict=True))]
    # A stock vision model keeps its images' positions to itself, for one prompt at a time.
    if all(0 < images_end(prompt) < len(prompt.ids) for prompt in prompts if prompt.media):
        with how.usage.timing("prompt_seconds"):
            batching = batching_of(model)
    else:
        batching = Batching.NONE
    if not batching:
        yield from ((row.index, list(reply_to(model, row.prompt, row.limit, how))) for row in rows)
        return
    # A second round is for the rows that passed LongRoPE's limit, and must be read again.
    while rows:
        for row in _Round(model, rows, how, batching).finished_rows():
            yield row.index, row.reply
        rows = [row for row in rows if not row.is_finished(how.stops)]


@dataclass(eq=False)
class _Row:
    index: int
    prompt: Prompt
    limit: int
    reply: list[int] = field(default_factory=list)
    prefixes: list[Prefix] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.reply)

    @property
    def so_far(self) -> Prompt:
        return Prompt(self.prompt.ids + self.reply, self.prompt.media)

    def is_finished(self, stops: Collection[int]) -> bool:
        return bool(self.reply) and (len(self.reply) >= self.limit or self.reply[-1] in stops)


class _Round:
    """A row's sequence lacks its newest token, which the next step gives it."""

    def __init__(self, model: nn.Module, rows: list[_Row], how: Decoding, batching: Batching) -> None:
        self.how, self.rope = how, own_rope(model)
        self.sequences = Sequences(model, how.setting, batching)
        self.waiting: deque[_Row] = deque()
        self.running: list[_Row] = []
        for index, prefixes in shared_prefixes([row.so_far for row in rows], list(map(self._rope_set, rows))):
            rows[index].prefixes = prefixes
            self.waiting.append(rows[index])
        if batching == Batching.EQUAL:
            self.waiting = deque(sorted(self.waiting, key=lambda row: (row.prefixes, row.length)))
        self.awaited = Counter(prefix for row in rows for prefix in row.prefixes)

    def finished_rows(self) -> Iterator[_Row]:
        how, limit = self.how, self.rope and self.rope.limit
        while self.waiting or self.running:
            with how.usage.timing("prompt_seconds"):
                self._read(self._admitted())
            with how.usage.timing("reply_seconds"):
                newest = {row: (row.reply or row.prompt.ids)[-1] for row in self.running}
                tokens = how.sample(self.sequences.step(newest)).tolist()
                how.usage.saw(self.sequences.nbytes)
            for row, token in zip(newest, tokens, strict=True):
                row.reply.append(token)
                if row.is_finished(how.stops) or (limit and row.length == limit + 1):
                    self.running.remove(row)
                    self.sequences.free(row)
                if row.is_finished(how.stops):
                    yield row

    def _admitted(self) -> list[_Row]:
        before = len(self.running)
        while self.waiting and (not self.running or self._has_place_for(self.waiting[0])):
            self.running.append(self.waiting.popleft())
        return self.running[before:]

    def _has_place_for(self, row: _Row) -> bool:
        other = self.running[0]
        if self.sequences.batching == Batching.EQUAL and row.length != other.length:
            return False
        # Such a row steps on an empty sequence, which a recurrent layer may treat apart.
        if (row.length == 1) != (other.length == 1):
            return False
        return len(self.running) < MOST_ROWS and self._most_bytes([*self.running, row]) <= self.how.room.size

    def _most_bytes(self, rows: Iterable[_Row]) -> int:
        """If every reply reaches its limit. A prefix counts once."""
        stretches: dict[Prefix | _Row, int] = {}
        for row in rows:
            start = 0
            for prefix in row.prefixes:
                stretches[prefix], start = prefix.length - start, prefix.length
            stretches[row] = len(row.prompt.ids) + row.limit - start
        return sum(map(self.how.room.taken_by, stretches.values()))

    def _read(self, rows: list[_Row]) -> None:
        sequences, rests = self.sequences, {}
        for row in rows:
            prompt, parent = row.so_far, None
            for prefix in row.prefixes:
                if prefix not in sequences.lengths:
                    self._branch(prefix, parent, row)
                    sequences.read({prefix: prompt.ids[sequences.lengths[prefix] : prefix.length]})
                parent = prefix
            self._branch(row, parent, row)
            rests[row] = prompt.ids[sequences.lengths[row] : -1]
            self.awaited.subtract(row.prefixes)
            for prefix in row.prefixes:
                if not self.awaited[prefix]:
                    sequences.free(prefix)
        sequences.read(rests)

    def _branch(self, name: Prefix | _Row, parent: Prefix | None, row: _Row) -> None:
        if parent:
            self.sequences.fork(name, parent)
        else:
            self.sequences.start(name, self._rope_set(row))
            self.sequences.read({name: row.prompt.ids[: images_end(row.prompt)]}, **row.prompt.media)

    def _rope_set(self, row: _Row) -> int:
        return self.rope.set_for(row.length) if self.rope else 0
