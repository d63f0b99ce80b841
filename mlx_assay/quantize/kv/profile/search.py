"""Size a model's cache under any setting, and search for the best setting within a budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
from mlx_assay.errors import InputError
from mlx_assay.quantize.allocation import Choice, allocate
from mlx_assay.quantize.kv import make_cache
from mlx_assay.quantize.kv.layers import kind, leaves
from mlx_assay.quantize.kv.setting import FLOAT_BITS, IN_FLOATS, WIDTHS, Setting
from mlx_assay.quantize.width import AFFINE_BITS
from mlx_assay.units import format_bytes, parse_size

SIDES = ("keys", "values")

DEFAULT_MAX_KL = 0.01
PROBE_BITS = 3
USUAL_MARGIN = 2.0
"""About what a bound is, as a multiple of a probe's KL. It is only for a first guess."""
_ESTIMATES, _AIM = 2, 0.85
_DEVIATIONS = 2
# A few texts can agree, or grow, by chance.
_LEAST_SPREAD, _MOST_GROWTH = 0.15, 2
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
        caches = make_cache(model, IN_FLOATS)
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
        setting = setting or IN_FLOATS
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


def kl_bound(by_text: np.ndarray, growth: float) -> float:
    """What another text is unlikely to pass, from the KL of each text and its growth over a doubling."""
    mean = by_text.mean()
    spread = max(by_text.std(ddof=1) if len(by_text) > 1 else mean / 2, _LEAST_SPREAD * mean)
    return float((mean + _DEVIATIONS * spread) * np.clip(growth, 1, _MOST_GROWTH))


@dataclass(frozen=True)
class Search:
    sizes: Sizes
    base: Setting
    """All but the widths and the recent tokens."""
    tokens: int
    """The length of the texts."""
    sensitivity: dict[Lane, float]
    """The KL with one lane at `PROBE_BITS` and the rest in floats."""
    probe: Callable[[Setting], float]

    def within_bytes(self, allowed: int, recents: Sequence[int] = _RECENT) -> Setting:
        """The best on the probes: a plan for each number of recent tokens, or one width for all layers."""
        if allowed >= self.sizes.total(None):
            return IN_FLOATS
        # A cache that is largely floats at this length would look better than it is at any other.
        measurable = [recent for recent in recents if 3 * _in_floats(recent) <= self.tokens] or _RECENT[:1]
        plans = [self._plan(replace(self.base, recent=recent), allowed) for recent in measurable]
        uniform = [replace(self.base, keys=(bits,), values=(bits,)) for bits in AFFINE_BITS]
        fitting = [setting for setting in uniform if self.sizes.total(setting) <= allowed]
        return min([*filter(None, plans), *fitting[-1:]], key=self.probe)

    def within_kl(
        self,
        max_kl: float,
        by_width: dict[int, float],
        estimate: Callable[[Setting], float],
        confirm: Callable[[Setting], float],
    ) -> Setting:
        """A small setting whose confirmed bound is within `max_kl`. Floats always are.

        `by_width` is from probes, and `estimate` gives a bound from the texts to choose on. The texts of
        `confirm` can only make the cache larger.
        """
        if not max_kl:
            return IN_FLOATS
        bit, least = self.sizes.stock(2) - self.sizes.stock(1), self.sizes.total(Setting((2,), (2,)))

        def aimed(nbytes: int, kl: float) -> int:
            # A bit more divides the KL by about four.
            return max(least, nbytes + round(bit * math.log(max(kl / (_AIM * max_kl), 1 / 16), 4)))

        bits = next((bits for bits, kl in by_width.items() if USUAL_MARGIN * kl <= 2 * max_kl), max(by_width))
        allowed = aimed(self.sizes.total(Setting((bits,), (bits,))), USUAL_MARGIN * by_width[bits])
        setting = self.within_bytes(allowed)
        for _ in range(_ESTIMATES):
            if setting.is_floats:
                break
            allowed = aimed(self.sizes.total(setting), kl := estimate(setting))
            setting = self.within_bytes(allowed, [setting.recent])
            if max_kl / 2 <= kl <= 2 * max_kl:
                break
        step = max(bit // 8, 1)
        while not setting.is_floats and (kl := confirm(setting)) > max_kl:
            allowed, step = max(aimed(self.sizes.total(setting), kl), allowed + step), 2 * step
            setting = self.within_bytes(allowed, [setting.recent])
        return setting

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
        # With few lanes, the plan that fills the budget best can be far from the one that loses least.
        for lane, pick in zip(lanes, allocate(choices, spare, nearly_full=0), strict=True):
            widths[lane.side][lane.layer] = WIDTHS[pick]
        return replace(setting, keys=tuple(widths["keys"]), values=tuple(widths["values"]))


def _in_floats(recent: int) -> int:
    return Setting.first + recent + Setting.group_size


def _noise(bits: int) -> float:
    """The variance of rounding, against that at `PROBE_BITS`. A small KL is proportional to it."""
    return 0 if bits == FLOAT_BITS else ((2**PROBE_BITS - 1) / (2**bits - 1)) ** 2
