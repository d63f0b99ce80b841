"""What a quantized cache alone costs: KL from the same model on a float cache."""

import copy
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import KVCache
from pydantic import BaseModel

from mlx_assay.checkpoint import Checkpoint, open_checkpoint
from mlx_assay.errors import CheckFailed
from mlx_assay.metrics import log_softmax
from mlx_assay.models.assembly import lazy_model
from mlx_assay.models.cpu_layers import tune_for_device
from mlx_assay.quantize.kv import Setting, make_cache, setting_for
from mlx_assay.quantize.kv.layers import kind, quantize_cache
from mlx_assay.quantize.kv.profile.search import Sizes
from mlx_assay.quantize.kv.setting import float_dtype

# A call's own tokens attend in floats. Calls that end where a group is quantized therefore see just what
# they would see token by token, as in generation.
STEP = Setting.group_size
FIRST_GROUP_ENDS = Setting.first + Setting.recent + STEP
# Each scored token keeps a float for every word of the vocabulary.
_MOST_SCORED = 2048
_RUIN = 1e3


class KVLoss(BaseModel):
    bits: int
    kl: float
    kl_p99: float
    top1: float
    tokens: int
    bytes: int
    """Of the cache at the longest window, in the folder's dtype."""
    float_bytes: int


class FloatRun:
    """A text read on a float cache, for other caches to be compared with."""

    def __init__(self, model: nn.Module, ids: Sequence[int], snapshots: int = 0) -> None:
        self.model, self._ids = model, mx.array(np.array(ids))[None]
        self._stride = min(STEP, 1 << max(0, (len(ids) - 1) // _MOST_SCORED).bit_length())
        self._calls = list(pairwise([0, *range(FIRST_GROUP_ENDS, len(ids), STEP), len(ids)]))
        self.positions = np.concatenate([np.arange(*call, self._stride) for call in self._calls])
        whole = [call for call, (start, end) in enumerate(self._calls) if end - start == STEP]
        later = whole[len(whole) // 2 :] or [len(self._calls) - 1]
        wanted = {later[round(place)] for place in np.linspace(len(later) - 1, 0, snapshots)}
        self._snapshots: dict[int, list[Any]] = {}
        self._expected: list[np.ndarray] = []
        cache = make_cache(model)
        for call in range(len(self._calls)):
            if call in wanted:
                self._snapshots[call] = copy.deepcopy(cache)
            self._expected.append(self._log_probabilities(call, cache))
            if np.isnan(self._expected[-1]).any():
                raise CheckFailed("The model gives NaN. `mlx-assay verify` finds the layer that does.")

    def compare(self, cache: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """At each of `positions`: the KL on this empty cache, and whether the likeliest token is the same."""
        kl, same = zip(*(self._compared(call, cache) for call in range(len(self._calls))), strict=True)
        return np.concatenate(kl), np.concatenate(same)

    def probe(self, setting: Setting) -> float:
        """A quick mean KL: the text is quantized at each snapshot, and only the next call is scored."""
        return float(np.concatenate(list(self._probes(setting))).mean())

    def _probes(self, setting: Setting) -> Iterator[np.ndarray]:
        for call, cache in self._snapshots.items():
            yield self._compared(call, quantize_cache(self.model, copy.deepcopy(cache), setting))[0]

    def _compared(self, call: int, cache: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        expected, found = self._expected[call], self._log_probabilities(call, cache)
        kl = np.einsum("tv,tv->t", np.exp(expected), expected - found)
        # An overflow must count as ruin, and stay a number that JSON can hold.
        return np.nan_to_num(kl, nan=_RUIN).clip(0, _RUIN), expected.argmax(-1) == found.argmax(-1)

    def _log_probabilities(self, call: int, cache: list[Any]) -> np.ndarray:
        """In NumPy, whose exponential is three times as fast as MLX's on a CPU."""
        logits = self.model(self._ids[:, slice(*self._calls[call])], cache=cache)
        scores = log_softmax(np.asarray(logits[0, :: self._stride].astype(mx.float32)))
        # Some models give minus infinity to tokens that they never use.
        return np.maximum(scores, -_RUIN, out=scores)


class _StockRounding(KVCache):
    """The numbers of mlx-lm's `QuantizedKVCache`, held as floats: its products take minutes on a CPU."""

    def __init__(self, bits: int, group_size: int, dtype: mx.Dtype) -> None:
        super().__init__()
        self.width, self.stored_dtype = (group_size, bits), dtype

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return super().update_and_fetch(self._rounded(keys), self._rounded(values))

    def _rounded(self, x: mx.array) -> mx.array:
        codes, scales, biases = mx.quantize(x.astype(self.stored_dtype), *self.width)
        return mx.dequantize(codes, scales.astype(x.dtype), biases.astype(x.dtype), *self.width)


def stock_cache(model: nn.Module, bits: int, group_size: int, dtype: str) -> list[Any] | None:
    """What `--kv-bits` gives in mlx-lm, from the first token. None if mlx-lm fails on this model."""
    try:
        real = [
            c.to_quantized(group_size, bits) if hasattr(c, "to_quantized") else c for c in make_cache(model)
        ]
        mx.eval(model(mx.array([[0, 0]]), cache=real))
    # A window, a head size, attention sinks and latent attention each fail in a way of their own.
    except (NotImplementedError, ValueError, TypeError, AttributeError, IndexError):
        return None
    rounding = (bits, group_size, getattr(mx, dtype))
    return [_StockRounding(*rounding) if kind(cache) == "KVCache" else cache for cache in make_cache(model)]


def kv_loss(
    folder: str | Path | Checkpoint,
    windows: Sequence[Sequence[int]],
    bits: int,
    model: nn.Module | None = None,
) -> KVLoss:
    """The loss of `--kv-bits` over windows of token ids. It holds the whole model, as generating does."""
    checkpoint = folder if isinstance(folder, Checkpoint) else open_checkpoint(folder)
    setting = setting_for(checkpoint, bits)
    model = tune_for_device(lazy_model(checkpoint)) if model is None else model
    results = [FloatRun(model, ids).compare(make_cache(model, setting)) for ids in windows]
    kl, same = map(np.concatenate, zip(*results, strict=True))
    sizes = Sizes.of(model, float_dtype(checkpoint), max(map(len, windows)))
    return KVLoss(
        bits=bits,
        kl=float(kl.mean()),
        kl_p99=float(np.percentile(kl, 99)),
        top1=float(same.mean()),
        tokens=len(kl),
        bytes=sizes.total(setting),
        float_bytes=sizes.total(None),
    )
