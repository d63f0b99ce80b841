"""The memory that a stock runtime needs for a folder, and the Macs that have it.

The cache's size is read from the runtime's own cache objects, after one step that MLX never evaluates. So
windows, recurrent states and latent attention count as that runtime stores them.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map_with_path

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.config import context_length
from mlx_assay.errors import InputError
from mlx_assay.log import logger
from mlx_assay.models.registry import family_for
from mlx_assay.models.text.stock import build_stock_model
from mlx_assay.units import parse_size

USUAL_CONTEXT = 4096
GIB = 1 << 30
MACS = tuple(size * GIB for size in (8, 16, 18, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512))
# Activations and logits take room beside the weights and the cache.
_WORKING_SHARE = 0.1
# A config with no limit, as Mamba's, has a context far past this.
_LONGEST_CONTEXT = 1 << 24


class CachePart(NamedTuple):
    fixed: int
    per_token: float = 0
    step: int = 1
    """It grows by this many tokens at a time."""
    window: int | None = None

    def nbytes(self, tokens: int) -> int:
        held = -(-tokens // self.step) * self.step
        return self.fixed + round(self.per_token * min(held, self.window or held))


@dataclass(frozen=True)
class Footprint:
    weights: int
    cache: tuple[CachePart, ...]
    context: int | None
    """The longest sequence that the folder declares."""

    @property
    def per_token(self) -> int:
        """The cache's growth while no window is full."""
        return round(sum(part.per_token for part in self.cache))

    def within(self, tokens: int) -> int:
        return min(tokens, self.context or tokens)

    def cache_bytes(self, tokens: int) -> int:
        return sum(part.nbytes(tokens) for part in self.cache)

    def nbytes(self, tokens: int) -> int:
        return self.weights + self.cache_bytes(tokens)

    def longest_on(self, mac: int) -> int:
        """The most tokens that a Mac with this much memory holds beside the weights."""
        return bisect_right(range(1, (self.context or _LONGEST_CONTEXT) + 1), room_on(mac), key=self.nbytes)

    def smallest_mac(self, tokens: int) -> int | None:
        return next((mac for mac in MACS if self.nbytes(tokens) <= room_on(mac)), None)


def parse_memory(size: int | str) -> int:
    """Memory is sold in binary units, so a `16GB` Mac has 16 GiB. A bare `16` means the same."""
    text = str(size).strip().lower()
    if re.fullmatch(r"\d{1,4}", text):
        text += "gb"
    try:
        return parse_size(re.sub(r"(?<=[kmgt])b?$", "ib", text))
    except InputError as error:
        raise InputError(
            f"--fit cannot be {str(size)[:40]!r}. Give the Mac's memory, such as 16GB."
        ) from error


def room_on(mac: int) -> int:
    """The bytes for weights and cache. Metal's default working set is 2/3 of up to 32 GiB, and else 3/4."""
    return int(mac * (2 / 3 if mac <= 32 * GIB else 3 / 4) * (1 - _WORKING_SHARE))


def footprint(config: Config, weights: int) -> Footprint | None:
    """For a folder's config and the bytes of its tensors. None if the runtime cannot take a step."""
    family, context = family_for(config), context_length(config)
    declared = context if context <= _LONGEST_CONTEXT else None
    if family.runtime not in ("mlx-lm", "mlx-vlm"):
        return Footprint(weights, (), declared)
    try:
        model = build_stock_model(config) if family.runtime == "mlx-lm" else family.build(config)
        return Footprint(weights, tuple(_parts(_stepped_cache(model, config))), declared)
    except Exception:  # A stock definition may raise anything, and `verify` is what reports it.
        logger.debug("One step of the model raised:", exc_info=True)
        return None


def _stepped_cache(model: nn.Module, config: Config) -> list[Any]:
    from mlx_lm.models.cache import make_prompt_cache

    dtype = getattr(mx, str(config.get("dtype") or config.get("torch_dtype") or "bfloat16"))
    may_cast = getattr(model, "cast_predicate", lambda _: True)

    def empty(path: str, value: mx.array) -> mx.array:
        """It takes no memory, even in a definition that evaluates something."""
        is_cast = mx.issubdtype(value.dtype, mx.floating) and may_cast(path)
        return mx.broadcast_to(mx.array(0, dtype if is_cast else value.dtype), value.shape)

    model.update(tree_map_with_path(empty, model.parameters()))
    model.eval()
    cache = make_prompt_cache(model)
    model(mx.zeros((1, 1), mx.int32), cache=cache)
    return cache


def _parts(caches: list[Any]) -> Iterator[CachePart]:
    for cache in caches:
        if hasattr(cache, "caches"):
            yield from _parts(cache.caches)
        elif isinstance(keys := getattr(cache, "keys", None), mx.array):
            window = getattr(cache, "max_size", None) or getattr(cache, "chunk_size", None)
            yield CachePart(0, cache.nbytes / keys.shape[-2], getattr(cache, "step", 1), window)
        elif cache is not None:
            yield CachePart(cache.nbytes)
