"""Call a model, read a prompt, and decode one sequence."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.errors import CheckFailed
from mlx_assay.models.cpu_layers import without_head
from mlx_assay.models.decoder import own_rope
from mlx_assay.quantize.kv.decoding.request import Decoding, Prompt
from mlx_assay.quantize.kv.layers import make_cache
from mlx_assay.upstream.mlx.cpu_attention import quick_exponentials

PREFILL_TOKENS = 512
"""A sequence's logits and attention scores are held for this many tokens at a time."""
# For fewer tokens, the way through NumPy costs what it saves.
_MANY_TOKENS = 4


def logits_of(model: nn.Module, ids: mx.array, cache: list[Any], **media: mx.array) -> mx.array:
    """`[batch, tokens]` to `[batch, tokens, vocabulary]`."""
    with quick_exponentials() if ids.size >= _MANY_TOKENS else nullcontext():
        return model(ids, cache=cache, **media)


def next_logits(model: nn.Module, ids: mx.array, cache: list[Any], **media: mx.array) -> mx.array:
    return logits_of(model, ids, cache, **media)[:, -1].astype(mx.float32)


def read_into(model: nn.Module, ids: mx.array, cache: list[Any], **media: mx.array) -> None:
    """Fill the cache, and compute no logits."""
    with without_head():
        logits_of(model, ids, cache, **media)
    mx.eval([layer.state for layer in cache])


def require_finite(logits: mx.array) -> mx.array:
    if not mx.isfinite(logits.max(-1)).all():
        raise CheckFailed("The model gives NaN or infinity. `mlx-assay verify` finds the layer that does.")
    return logits


def prefill(model: nn.Module, ids: mx.array, cache: list[Any], media: Mapping[str, mx.array]) -> mx.array:
    """Read a prompt into the cache. The result is the next token's logits, `[batch, vocabulary]`."""
    rope, count = own_rope(model), ids.shape[1]
    # Told of the whole length, RoPE rotates the first tokens as the last will need them.
    is_told = rope and rope.set_for(count) and cache[0].empty() and not getattr(cache[0], "rope_sets", None)
    if rope and is_told:
        choose_rope(cache, [rope.set_for(count)] * len(ids))
    # An image's tokens must come in the same call as its pixels.
    *starts, last = range(0, count, count if media else PREFILL_TOKENS)
    for start in starts:
        read_into(model, ids[:, start : start + PREFILL_TOKENS], cache)
    logits = require_finite(next_logits(model, ids[:, last:], cache, **media))
    if is_told:
        choose_rope(cache, None)
    return logits


def choose_rope(cache: list[Any], sets: Sequence[int] | None) -> None:
    """For each row, what `Rope.set_for` gave. With None, our decoders choose by the tokens so far."""
    for layer in cache:
        layer.rope_sets = sets


def reply_to(
    model: nn.Module, prompt: Prompt, limit: int, how: Decoding, saved: list[Any] | None = None
) -> Iterator[int]:
    """One prompt's reply, its stop token included. `saved` is the cache to go on from."""
    cache = saved or make_cache(model, how.setting)
    with how.usage.timing("prompt_seconds"):
        token = how.sample(prefill(model, mx.array([prompt.ids]), cache, prompt.media))
    with how.usage.timing("reply_seconds"):
        for step in range(limit):
            current = token
            if step + 1 < limit:
                # A GPU runs the next step while Python prints this one.
                token = how.sample(next_logits(model, current[:, None], cache))
                mx.async_eval(token)
            yield (new := int(current.item()))
            if new in how.stops:
                break
        # Other ranks wait for this one's part in the step that was started.
        mx.eval(token)
    how.usage.saw(sum(layer.nbytes for layer in cache))
