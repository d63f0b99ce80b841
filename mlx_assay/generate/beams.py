"""Beam search for one prompt. On pages, the beams hold one copy of all that they have in common."""

from collections.abc import Callable, Collection
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.models.decoder import own_rope
from mlx_assay.quantize.kv.decoding.request import Decoding, Prompt
from mlx_assay.quantize.kv.decoding.single import choose_rope, next_logits, prefill
from mlx_assay.quantize.kv.layers import paged_cache, reorder

Advance = Callable[[list[int], list[list[int]]], mx.array]
"""From each new beam's parent and reply so far, to the logits of their next tokens."""


class Beams:
    """The model's side of the search."""

    def __init__(self, model: nn.Module, prompt: Prompt, how: Decoding, saved: list[Any] | None) -> None:
        """`saved` is the cache to go on from. Without one, the beams begin on empty pages."""
        self.model, self.prompt, self.how = model, prompt, how
        self.cache = paged_cache(model, how.setting) if saved is None else saved
        # Only a prompt that is whole here can be read again. Otherwise the decoder sees to LongRoPE.
        self.rope = own_rope(model) if saved is None else None

    def start(self, length: int = 0) -> mx.array:
        """Read the prompt, as the start of a sequence of that length."""
        if self.rope:
            choose_rope(self.cache, [self.rope.set_for(max(length, len(self.prompt.ids)))])
        return prefill(self.model, mx.array([self.prompt.ids]), self.cache, self.prompt.media)

    def advance(self, parents: list[int], replies: list[list[int]]) -> mx.array:
        length, new = len(self.prompt.ids) + len(replies[0]), [reply[-1:] for reply in replies]
        if self.rope and self.rope.limit == length - 1:
            # LongRoPE's long factors change every key.
            self.cache, parents, new = paged_cache(self.model, self.how.setting), [0] * len(parents), replies
            self.start(length)
        reorder(self.cache, parents)
        if self.rope:
            choose_rope(self.cache, [self.rope.set_for(length)] * len(parents))
        logits = next_logits(self.model, mx.array(new), self.cache)
        self.how.usage.saw(sum(layer.nbytes for layer in self.cache))
        return logits


def beam_search(
    logits: mx.array, advance: Advance, beams: int, stops: Collection[int], max_tokens: int
) -> list[int]:
    """The reply with the best mean log probability, found as transformers finds it by default."""
    running: list[tuple[float, list[int]]] = [(0.0, [])]
    finished: list[tuple[float, list[int]]] = []
    for length in range(1, max_tokens + 1):
        totals = (nn.log_softmax(logits) + mx.array([[score] for score, _ in running])).flatten()
        # Enough candidates that `beams` go on even if every stop token of every beam is among them.
        count = min(beams * (1 + len(stops)), totals.size)
        best = mx.argpartition(-totals, count - 1)[:count]
        candidates = sorted(zip(totals[best].tolist(), best.tolist(), strict=True), reverse=True)
        parents: list[int] = []
        continued: list[tuple[float, list[int]]] = []
        for rank, (score, index) in enumerate(candidates):
            parent, token = divmod(index, logits.shape[-1])
            reply = [*running[parent][1], token]
            if token in stops or length == max_tokens:
                finished += [(score / length, reply)] if rank < beams else []
            elif len(continued) < beams:
                parents.append(parent)
                continued.append((score, reply))
        running, finished = continued, sorted(finished, reverse=True)[:beams]
        if not running or (len(finished) == beams and running[0][0] / length <= finished[-1][0]):
            break
        logits = advance(parents, [reply for _, reply in running])
    return finished[0][1]
