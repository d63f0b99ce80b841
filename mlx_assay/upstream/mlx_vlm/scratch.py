"""A cache for one prompt, which no later token reads.

mlx-vlm's models are right only with a cache. A run that holds one layer at a time must not keep every layer's
keys, and a block that is run twice must not see its own. The caches have no common way to be emptied or
copied, so this works on their attributes.
"""

import copy
from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import mlx.nn as nn


def scratch_cache(language: nn.Module) -> list[Any]:
    """The cache that `generate` makes, marked for the functions below."""
    from mlx_vlm.models.cache import make_prompt_cache

    cache = make_prompt_cache(language)
    entries = {id(entry): entry for entry in cache if entry is not None}
    # With fewer entries than layers, a layer may read another's, as in Gemma 3n.
    is_private = len(entries) == len(getattr(language, "layers", ()))
    for entry in entries.values():
        entry.scratch = "private" if is_private else "shared"
    return cache


def spare(argument: Any) -> Any:
    """A block's argument, or a copy if it is a scratch cache, which the block would change."""
    return copy.deepcopy(argument) if hasattr(argument, "scratch") else argument


def forget(arguments: Iterable[Any]) -> None:
    """Free what a block has just put in a scratch cache of its own. Offsets and shapes stay."""
    for argument in arguments:
        if getattr(argument, "scratch", None) == "private":
            _blanked(argument)


def _blanked(value: Any) -> Any:
    """NaN takes no memory, and shows if the value is read after all."""
    if isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating):
        return mx.broadcast_to(mx.array(mx.nan, value.dtype), value.shape)
    if type(value) in (list, tuple):
        return type(value)(map(_blanked, value))
    if hasattr(type(value), "state") and not isinstance(value, nn.Module):
        vars(value).update({name: _blanked(held) for name, held in vars(value).items()})
    return value
