"""What a quantized cache alone costs: KL from the same model on a float cache."""

import copy
from collections.abc import Callable, Sequence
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
from mlx_assay.quantize.kv.decoding.single import logits_of, read_into
from mlx_assay.quantize.kv.layers import kind, tokens_in_order
from mlx_assay.quantize.kv.profile.search import Sizes
from mlx_assay.quantize.kv.setting import float_dtype

# A call's own tokens attend in floats. Calls that end where a group is quantized therefore see just what
# they would see token by token, as in generation.
STEP = Setting.group_size
FIRST_GROUP_ENDS = Setting.first + Setting.recent + STEP
# Each scored token keeps a float32 for every word of the vocabulary.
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
    """Texts of one length, read as a batch on a float cache, for other caches to be compared with."""

    def __init__(
        self, model: nn.Module, texts: Sequence[Sequence[int]], *, for_profile: bool = False
    ) -> None:
        """A profile's run does not score the first quarter, keeps 16 bits of each score, and can `probe`."""
        self.model, self._ids = model, mx.array(np.array(texts))
        rows, length = self._ids.shape
        edges = [*range(FIRST_GROUP_ENDS, length, STEP), length]
        if for_profile:
            self._unscored = [0, *(edge for edge in edges if edge <= max(length // 4, FIRST_GROUP_ENDS))]
        else:
            self._unscored = [0]
        self._calls = list(pairwise([self._unscored[-1], *edges[len(self._unscored) - 1 :]]))
        scored = rows * (length - self._unscored[-1]) // (1 + for_profile)
        self._stride = min(STEP, 1 << max(0, (scored - 1) // _MOST_SCORED).bit_length())
        self.positions = np.concatenate([np.arange(*call, self._stride) for call in self._calls])
        whole = [call for call, (start, end) in enumerate(self._calls) if end - start == STEP]
        self._probed = whole[3 * len(whole) // 4] if whole else 0
        self._snapshot: list[Any] = []
        self._expected: list[np.ndarray] = []
        cache = self._begun(make_cache(model))
        for call, (start, end) in enumerate(self._calls):
            if for_profile and call == self._probed:
                self._snapshot = copy.deepcopy(cache)
            scores = self._log_probabilities(start, end, cache)
            if np.isnan(scores).any():
                raise CheckFailed("The model gives NaN. `mlx-assay verify` finds the layer that does.")
            # One layer's loss, which probes measure, can be as small as the rounding.
            self._expected.append(
                scores.astype(np.float16) if for_profile and call != self._probed else scores
            )

    def compare(self, cache: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """`[texts, positions]`: the KL on this empty cache, and whether the likeliest token is the same."""
        self._begun(cache)
        pairs = zip(self._expected, self._calls, strict=True)
        kl, same = zip(
            *(_compared(expected, self._log_probabilities(*call, cache)) for expected, call in pairs),
            strict=True,
        )
        return np.concatenate(kl, axis=1), np.concatenate(same, axis=1)

    def probe(self, quantized: Callable[[list[Any]], list[Any]], tokens: int = STEP // 2) -> float:
        """A quick mean KL: the float cache is quantized late in the texts, and the next tokens are scored."""
        start, end = self._calls[self._probed]
        found = self._log_probabilities(
            start, min(start + tokens, end), quantized(copy.deepcopy(self._snapshot))
        )
        return float(_compared(self._expected[self._probed][:, : found.shape[1]], found)[0].mean())

    def _begun(self, cache: list[Any]) -> list[Any]:
        for start, end in pairwise(self._unscored):
            read_into(self.model, self._ids[:, start:end], cache)
        return cache

    def _log_probabilities(self, start: int, end: int, cache: list[Any]) -> np.ndarray:
        """In NumPy, whose exponential is many times as fast as MLX's on a CPU."""
        logits = logits_of(self.model, self._ids[:, start:end], cache)[:, :: self._stride].astype(mx.float32)
        mx.eval(logits)
        scores = log_softmax(np.asarray(logits))
        # Some models give minus infinity to tokens that they never use.
        return np.maximum(scores, -_RUIN, out=scores)


def _compared(expected: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    expected = expected.astype(np.float32, copy=False)
    # Normalized again, the rounding of `expected` to 16 bits adds only its square: about 1e-7.
    shares = np.exp(expected)
    totals = shares.sum(-1)
    kl = np.einsum("btv,btv->bt", shares, expected - found) / totals - np.log(totals)
    # An overflow must count as ruin, and stay a number that JSON can hold.
    return np.nan_to_num(kl, nan=_RUIN).clip(0, _RUIN), expected.argmax(-1) == found.argmax(-1)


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


def stock_can_quantize(model: nn.Module, bits: int, group_size: int) -> bool:
    try:
        real = [
            c.to_quantized(group_size, bits) if hasattr(c, "to_quantized") else c for c in make_cache(model)
        ]
        mx.eval(model(mx.array([[0, 0]]), cache=real))
    # A window, a head size, attention sinks and latent attention each fail in a way of their own.
    except (NotImplementedError, ValueError, TypeError, AttributeError, IndexError):
        return False
    return True


def rounded_as_stock(caches: list[Any], bits: int, group_size: int, dtype: str) -> list[Any]:
    """Float caches as `--kv-bits` makes them in mlx-lm, from the first token."""

    def rounded(cache: Any) -> Any:
        result = _StockRounding(bits, group_size, getattr(mx, dtype))
        if cache.keys is not None:
            result.update_and_fetch(*tokens_in_order(cache))
        result.embeddings = getattr(cache, "embeddings", None)
        return result

    return [rounded(cache) if kind(cache) == "KVCache" else cache for cache in caches]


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
    results = [FloatRun(model, [ids]).compare(make_cache(model, setting)) for ids in windows]
    kl, same = (np.concatenate(parts, axis=1)[0] for parts in zip(*results, strict=True))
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
