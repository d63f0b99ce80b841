"""Size a model's cache under any setting, and search for the best setting within a budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
from mlx_assay.errors import InputError
from mlx_assay.quantize.allocation import Choice, allocate
from mlx_assay.quantize.kv import make_cache
from mlx_assay.quantize.kv.layers import kind, leaves
from mlx_assay.quantize.kv.setting import FLOAT_BITS, WIDTHS, Setting
from mlx_assay.quantize.width import AFFINE_BITS
from mlx_assay.units import format_bytes, parse_size

SIDES = ("keys", "values")

DEFAULT_MAX_KL = 0.01
PROBE_BITS = 3
_KL_ROUNDS = 4
_MOST_CONTEXT = 100_000_000
# A group apart, so that every choice quantizes at the same positions and one float run serves them all.
_RECENT = tuple(Setting.recent + groups * Setting.group_size for groups in (0, 1, 3))


class Lane(NamedTuple):
    """One layer's keys, or its values."""

    layer: int
    side: str
    heads: int
    size: int
    tokens: int
    slides: bool


@dataclass(frozen=True)
class Sizes:
    lanes: list[Lane]
    """What can be quantized."""
    other_bytes: int
    layers: int
    float_bytes: int
    """Of one float."""

    @classmethod
    def of(cls, model: nn.Module, dtype: str, context: int) -> "Sizes":
        caches = make_cache(model, Setting((FLOAT_BITS,), (FLOAT_BITS,)))
        model(mx.array([[0]]), cache=caches)
        lanes, other, float_bytes = [], 0, FLOAT_DTYPES[dtype].itemsize
        for layer, cache in enumerate(caches):
            if kind(cache) != "PackedCache":
                other += sum(_passed_through(leaf, context, float_bytes) for leaf in leaves([cache]))
                continue
            tokens = min(context, cache.window or cache.chunk_size or context)
            for side, store in zip(SIDES, cache.stores, strict=False):
                _, heads, _, size = store.tail.shape
                lanes.append(Lane(layer, side, heads, size, tokens, tokens < context))
        return cls(lanes, other, len(caches), float_bytes)

    def lane(self, lane: Lane, bits: int, setting: Setting) -> int:
        """At the worst moment: a group that is one token short of whole is still in floats."""
        group = setting.group_size
        floats = setting.first + setting.recent + group - 1
        if bits == FLOAT_BITS or lane.tokens <= floats:
            return self._bytes(lane, lane.tokens, 0, bits, group)
        return self._bytes(lane, floats, lane.tokens - floats + lane.slides * (group - 1), bits, group)

    def total(self, setting: Setting | None) -> int:
        setting = setting or Setting((FLOAT_BITS,), (FLOAT_BITS,))
        widths = (getattr(setting.of_layer(lane.layer), lane.side)[0] for lane in self.lanes)
        return self.other_bytes + sum(map(self.lane, self.lanes, widths, [setting] * len(self.lanes)))

    def stock(self, bits: int, group_size: int = 64) -> int:
        """With every token at one width, as in mlx-lm."""
        return self.other_bytes + sum(
            self._bytes(lane, 0, lane.tokens, bits, group_size) for lane in self.lanes
        )

    def _bytes(self, lane: Lane, floats: int, packed: int, bits: int, group_size: int) -> int:
        per_channel = floats * self.float_bytes + packed * (bits / 8 + 2 * self.float_bytes / group_size)
        return math.ceil(lane.heads * lane.size * per_channel)


def _passed_through(cache: Any, context: int, float_bytes: int) -> int:
    if not isinstance(getattr(cache, "keys", None), mx.array):
        return cache.nbytes
    channels = sum(side[:, :, 0].size for side in (cache.keys, cache.values))
    return channels * min(context, getattr(cache, "max_size", context)) * float_bytes


@dataclass(frozen=True, kw_only=True)
class Budget:
    """One of a KL, a size, or the size of mlx-lm's cache at so many bits. Sizes are for `context` tokens."""

    max_kl: float | None = None
    max_size: int | str | None = None
    bits: int | None = None
    context: int | None = None

    def __post_init__(self) -> None:
        if sum(limit is not None for limit in (self.max_kl, self.max_size, self.bits)) > 1:
            raise InputError("--max-kl, --max-size and --kv-bits each set the budget. Give only one of them.")
        if self.max_kl is not None and not 0 <= self.max_kl < math.inf:
            raise InputError(f"--max-kl cannot be {self.max_kl}. Give nats a token, such as 0.005.")
        if self.bits is not None and self.bits not in AFFINE_BITS:
            raise InputError(f"A KV budget cannot be {self.bits} bits. Choose 2, 3, 4, 5, 6 or 8.")
        if self.context is not None and not 0 < self.context <= _MOST_CONTEXT:
            raise InputError(f"--context cannot be {self.context}. Give a number of tokens, such as 32768.")
        if self.max_size is not None:
            parse_size(self.max_size)

    def max_bytes(self, sizes: Sizes) -> int | None:
        if self.max_size is None and self.bits is None:
            return None
        allowed = sizes.stock(self.bits) if self.bits else parse_size(self.max_size or 0)
        if allowed < (least := sizes.total(Setting((2,), (2,)))):
            raise InputError(
                f"The budget is {format_bytes(allowed)}, and the smallest cache for that context takes "
                f"{format_bytes(least)} ({least:,} bytes). Raise the budget, or change --context."
            )
        return allowed


class Candidate(NamedTuple):
    setting: Setting
    bytes: int
    kl: float


@dataclass(frozen=True)
class Search:
    sizes: Sizes
    base: Setting
    """All but the widths and the recent tokens."""
    sensitivity: dict[Lane, float]
    """The KL with one lane at `PROBE_BITS` and the rest in floats."""
    probe: Callable[[Setting], float]
    measure: Callable[[Setting], Candidate]

    def within_bytes(self, allowed: int, uniform: list[Candidate]) -> Candidate:
        candidates = [
            self._best_plan(allowed),
            *(candidate for candidate in uniform if candidate.bytes <= allowed),
        ]
        return min(candidates, key=lambda candidate: candidate.kl)

    def within_kl(self, max_kl: float, uniform: list[Candidate]) -> Candidate:
        """The smallest setting that was measured to pass. `uniform` has floats, which always do."""

        def smallest() -> Candidate:
            return min(
                (candidate for candidate in candidates if candidate.kl <= max_kl),
                key=lambda candidate: candidate.bytes,
            )

        candidates, least = list(uniform), min(candidate.bytes for candidate in uniform)
        bit = self.sizes.stock(2) - self.sizes.stock(1)
        latest = smallest()
        for _ in range(_KL_ROUNDS if latest.kl else 0):
            # A bit more divides the KL by about four. The aim is just inside the limit.
            bits = math.log(max(latest.kl, max_kl / 16) / (0.9 * max_kl), 4)
            allowed = min(max(least, latest.bytes + round(bits * bit)), smallest().bytes - bit // 10)
            if allowed < least:
                break
            candidates.append(latest := self._best_plan(allowed))
            if 0.8 * max_kl <= latest.kl <= max_kl:
                break
        return smallest()

    def _best_plan(self, allowed: int) -> Candidate:
        plans = (self._plan(replace(self.base, recent=recent), allowed) for recent in _RECENT)
        return self.measure(min(filter(None, plans), key=self.probe))

    def _plan(self, setting: Setting, allowed: int) -> Setting | None:
        lanes, spare = self.sizes.lanes, allowed - self.sizes.other_bytes
        choices = [
            [
                Choice(self.sizes.lane(lane, bits, setting), self.sensitivity[lane] * _noise(bits))
                for bits in WIDTHS
            ]
            for lane in lanes
        ]
        if sum(min(choice.nbytes for choice in options) for options in choices) > spare:
            return None
        spare = min(spare, sum(max(choice.nbytes for choice in options) for options in choices))
        widths = {side: [FLOAT_BITS] * self.sizes.layers for side in SIDES}
        for lane, pick in zip(lanes, allocate(choices, spare), strict=True):
            widths[lane.side][lane.layer] = WIDTHS[pick]
        return replace(setting, keys=tuple(widths["keys"]), values=tuple(widths["values"]))


def _noise(bits: int) -> float:
    """The variance of rounding, against that at `PROBE_BITS`. A small KL is proportional to it."""
    return 0 if bits == FLOAT_BITS else ((2**PROBE_BITS - 1) / (2**bits - 1)) ** 2
