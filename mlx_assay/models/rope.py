"""Rotary position embeddings, with each kind of scaling as transformers computes it."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint import Config

Offset: TypeAlias = int | mx.array
"""How many tokens precede a call's first: one number, or one for each row of a padded batch."""


class Rope:
    """Rotates `[batch, heads, tokens, head size]`. It is no Module, since its arrays are not weights."""

    def __init__(self, config: Config, head_dim: int) -> None:
        settings = rope_settings(config)
        self.kind = settings["type"]
        share = settings.get("partial_rotary_factor", 1.0)
        self.dims = head_dim if self.kind == "proportional" else int(head_dim * share)
        self.limit: int | None = None
        """LongRoPE only: a sequence longer than this takes the long factors at every position."""
        self._settings = settings
        self._head_dim = head_dim
        self._interleaved = bool(config.get("rope_traditional"))
        periods = _periods(settings["rope_theta"], self.dims)
        if self.kind == "proportional":
            # The slowest pairs stand still.
            periods[int(head_dim * share) // 2 :] = np.inf
        if self.kind == "longrope":
            self.limit = settings["original_max_position_embeddings"]
            self._short = self._table(*_longrope(settings, periods, "short"))
            self._long = self._table(*_longrope(settings, periods, "long"))
        else:
            self._short = self._long = self._table(*_scaled(settings, periods))

    def __call__(self, x: mx.array, offset: Offset = 0, sets: Sequence[int] | None = None) -> mx.array:
        """With `sets`, each row is rotated as the start of a longer sequence, for which `set_for` gave it."""
        if self.limit is None and self.kind != "dynamic":
            return self._rotate(x, offset, *self._short)
        starts = [offset] * len(x) if isinstance(offset, int) else offset.tolist()
        chosen = [
            max(self.set_for(start + x.shape[2]), least)
            for start, least in zip(starts, sets or [0] * len(x), strict=True)
        ]
        if len(set(chosen)) == 1:
            return self._rotate(x, offset, *self._table_for(chosen[0]))
        return mx.concatenate(
            [
                self._rotate(x[row : row + 1], starts[row], *self._table_for(length))
                for row, length in enumerate(chosen)
            ]
        )

    def set_for(self, length: int) -> int:
        """Names the frequencies of a sequence that long, by the shortest length that has them, or by 0."""
        if self.limit is not None:
            return self.limit + 1 if length > self.limit else 0
        return length if self.kind == "dynamic" and length > self._settings["max_position_embeddings"] else 0

    def _table_for(self, length: int) -> tuple[mx.array, mx.array | None]:
        if self.limit is not None:
            return self._long if length > self.limit else self._short
        factor, trained = self._settings["factor"], self._settings["max_position_embeddings"]
        if length <= trained:
            return self._short
        growth = (factor * length / trained - factor + 1) ** (self.dims / (self.dims - 2))
        return self._table(_periods(self._settings["rope_theta"] * growth, self.dims), 1.0)

    def _table(self, periods: np.ndarray, gain: float) -> tuple[mx.array, mx.array | None]:
        gains = np.where(np.arange(self._head_dim) < self.dims, gain, 1).astype(np.float32)
        return mx.array(periods.astype(np.float32)), None if gain == 1 else mx.array(gains)

    def _rotate(self, x: mx.array, offset: Offset, periods: mx.array, gains: mx.array | None) -> mx.array:
        if gains is not None:
            # In float32: a gain rounded to bfloat16 would bias every attention score.
            x = (x * gains).astype(x.dtype)
        return mx.fast.rope(
            x, self.dims, traditional=self._interleaved, base=None, scale=1.0, offset=offset, freqs=periods
        )


def rope_settings(config: Config) -> Config:
    """A config's RoPE keys in one dictionary.

    Where `rope_theta` is at the top level, `rope_parameters` is not read. Stock runtimes do not read it
    either, and so a wrong value in the keys that they do read cannot hide.
    """
    nested = config.get("rope_scaling") or ({} if "rope_theta" in config else config.get("rope_parameters"))
    outer = (
        "rope_theta",
        "partial_rotary_factor",
        "max_position_embeddings",
        "original_max_position_embeddings",
    )
    settings = (
        {"rope_theta": 10000.0} | (nested or {}) | {key: config.get(key) for key in outer if config.get(key)}
    )
    settings = {key: value for key, value in settings.items() if value is not None}
    settings.setdefault("original_max_position_embeddings", settings.get("max_position_embeddings"))
    kind = settings.get("type") or settings.get("rope_type") or "default"
    if kind == "proportional":
        settings |= {key: value for key, value in (nested or {}).items() if key == "partial_rotary_factor"}
    # Early Phi-3 configs call LongRoPE "su" or "yarn".
    return settings | {"type": "longrope" if kind in ("su", "yarn") and "long_factor" in settings else kind}


def longrope_gain(settings: Config, which: str) -> float:
    """The factor on rotated queries and keys, for `which` "short" or "long"."""
    if gain := settings.get(f"{which}_mscale") or settings.get("attention_factor"):
        return gain
    original = settings["original_max_position_embeddings"]
    stretch = settings.get("factor") or settings["max_position_embeddings"] / original
    return math.sqrt(1 + math.log(max(stretch, 1)) / math.log(original))


def _periods(theta: float, dims: int) -> np.ndarray:
    """Positions a radian, `[dims / 2]`, rounded where PyTorch rounds: the last bit shows by token 4,096."""
    exponents = np.arange(0, dims, 2, dtype=np.float32) / np.float32(dims)
    return (np.float32(theta) ** exponents.astype(np.float64)).astype(np.float32)


def _longrope(settings: Config, periods: np.ndarray, which: str) -> tuple[np.ndarray, float]:
    factors = np.array(settings[f"{which}_factor"], np.float32)
    if factors.shape != periods.shape:
        raise ValueError(f"{which}_factor has {factors.size} numbers, and the head size needs {periods.size}")
    return factors * periods, longrope_gain(settings, which)


def _scaled(settings: Config, periods: np.ndarray) -> tuple[np.ndarray, float]:
    match settings["type"]:
        case "default" | "dynamic":
            return periods, 1.0
        case "linear":
            return periods * settings["factor"], 1.0
        case "proportional":
            return periods * settings.get("factor", 1.0), 1.0
        case "llama3":
            turns = settings["original_max_position_embeddings"] / (2 * math.pi * periods)
            low, high = settings.get("low_freq_factor", 1.0), settings.get("high_freq_factor", 4.0)
            return _blend(periods, settings["factor"], (high - turns) / (high - low)), 1.0
        case "yarn":
            return _yarn(settings, periods)
    raise ValueError(f"the RoPE type {settings['type']!r} is not supported")


def _blend(periods: np.ndarray, factor: float, share: np.ndarray) -> np.ndarray:
    """Each frequency moves by its share, from 0 to 1, of the way to `factor` times slower."""
    share = share.clip(0, 1)
    return periods / (1 - share + share / factor)


def _yarn(settings: Config, periods: np.ndarray) -> tuple[np.ndarray, float]:
    original = settings["original_max_position_embeddings"]
    factor = settings.get("factor") or settings["max_position_embeddings"] / original

    def pair_that_turns(times: float) -> float:
        return periods.size * math.log(original / (2 * math.pi * times), settings["rope_theta"])

    first, last = (
        pair_that_turns(settings.get("beta_fast") or 32),
        pair_that_turns(settings.get("beta_slow") or 1),
    )
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * periods.size - 1)
    share = (np.arange(periods.size) - first) / (last - first or 0.001)
    return _blend(periods, factor, share), yarn_gain(settings, factor)


def yarn_mscale(factor: float, strength: float) -> float:
    """Peng et al., 2023 (arXiv:2309.00071), with DeepSeek's strength."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def yarn_gain(settings: Config, factor: float) -> float:
    """The factor on rotated queries and keys."""
    mscale, all_dims = settings.get("mscale"), settings.get("mscale_all_dim")
    if not (mscale and all_dims):
        mscale, all_dims = 1, 0
    return settings.get("attention_factor", yarn_mscale(factor, mscale) / yarn_mscale(factor, all_dims))
