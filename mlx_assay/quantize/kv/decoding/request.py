"""What decoding is given: prompts, a way to choose tokens, and room for the cache."""

import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.quantize.kv.setting import Setting

Sampler = Callable[[mx.array], mx.array]
"""Logits `[batch, vocabulary]` to tokens `[batch]`."""
MOST_TOKENS = 1 << 40


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    media: Mapping[str, mx.array] = field(default_factory=dict)
    """`pixel_values` and whatever else a vision model takes beside the ids."""


def greedy(logits: mx.array) -> mx.array:
    return logits.argmax(-1)


def make_sampler(temperature: float, top_p: float) -> Sampler:
    """As in transformers, the temperature applies before top-p."""
    from mlx_lm.sample_utils import apply_top_p

    def sample(logits: mx.array) -> mx.array:
        log_probabilities = nn.log_softmax(logits / temperature)
        return mx.random.categorical(
            apply_top_p(log_probabilities, top_p) if top_p < 1 else log_probabilities
        )

    return sample if temperature else greedy


class Room(NamedTuple):
    """By default, room for anything."""

    size: int = 0
    """Bytes."""
    fixed: int = 0
    """What any sequence takes: recurrent states, and pages that are not full."""
    rates: tuple[tuple[float, int], ...] = ()
    """Bytes for each token, up to so many tokens."""

    def taken_by(self, tokens: int) -> int:
        return self.fixed + round(sum(rate * min(tokens, most) for rate, most in self.rates))

    def taken_by_reply(self, prompt: int, reply: int, beams: int) -> int:
        return self.taken_by(prompt + reply) + (beams - 1) * self.taken_by(reply)

    def longest_reply(self, prompt: int, beams: int = 1) -> int:
        """The tokens that fit after a prompt of so many, in each of the beams."""
        replies = range(1, MOST_TOKENS)
        return bisect_right(replies, self.size, key=lambda reply: self.taken_by_reply(prompt, reply, beams))


@dataclass
class Usage:
    prompt_seconds: float = 0
    reply_seconds: float = 0
    cache_bytes: int = 0
    """The most that was held between two calls of the model."""

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        setattr(self, name, getattr(self, name) + time.perf_counter() - start)

    def saw(self, cache_bytes: int) -> None:
        self.cache_bytes = max(self.cache_bytes, cache_bytes)


@dataclass(frozen=True)
class Decoding:
    """How tokens are chosen and cached."""

    stops: Collection[int]
    setting: Setting | None = None
    sample: Sampler = greedy
    room: Room = field(default_factory=Room)
    usage: Usage = field(default_factory=Usage)
