"""Token loops: a batch of prompts, greedy or sampled, and beam search for one prompt."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.errors import CheckFailed

Sampler = Callable[[mx.array], mx.array]
"""Logits `[batch, vocabulary]` to tokens `[batch]`."""

# A prompt's logits and attention scores are held for this many tokens at a time.
_PREFILL_TOKENS = 512


def make_sampler(temperature: float, top_p: float) -> Sampler:
    """As in transformers, the temperature applies before top-p."""
    from mlx_lm.sample_utils import apply_top_p

    def sample(logits: mx.array) -> mx.array:
        if temperature == 0:
            return logits.argmax(-1)
        log_probabilities = nn.log_softmax(logits / temperature)
        return mx.random.categorical(
            apply_top_p(log_probabilities, top_p) if top_p < 1 else log_probabilities
        )

    return sample


def left_padded(prompts: Sequence[Sequence[int]]) -> tuple[mx.array, list[int]]:
    """Ids `[batch, longest]`, and the padding in each row. The cache masks it, so any id will do."""
    padding = [max(map(len, prompts)) - len(prompt) for prompt in prompts]
    return mx.array(
        [[0] * count + list(prompt) for count, prompt in zip(padding, prompts, strict=True)]
    ), padding


def prefill(model: nn.Module, ids: mx.array, cache: list[Any], media: Mapping[str, mx.array]) -> mx.array:
    """Read a prompt into the cache. The result is the next token's logits, `[batch, vocabulary]`."""
    # An image's tokens must come in the same call as its pixels.
    step = ids.shape[1] if media else _PREFILL_TOKENS
    for start in range(0, ids.shape[1], step):
        logits = _next_logits(model, ids[:, start : start + step], cache, **media)
        mx.eval(logits)
    if not mx.isfinite(logits.max(-1)).all():
        raise CheckFailed("The model gives NaN or infinity. `mlx-assay verify` finds the layer that does.")
    return logits


def _next_logits(model: nn.Module, ids: mx.array, cache: list[Any], **media: mx.array) -> mx.array:
    return model(ids, cache=cache, **media)[:, -1].astype(mx.float32)


def sampled_tokens(
    model: nn.Module,
    logits: mx.array,
    cache: list[Any],
    sample: Sampler,
    stops: Collection[int],
    max_tokens: int,
) -> Iterator[dict[int, int]]:
    """At each step, the new token of every row that has not stopped, its stop token included."""
    running, tokens = set(range(len(logits))), sample(logits)
    for step in range(max_tokens):
        current = tokens
        if step + 1 < max_tokens:
            # A GPU runs the next step while Python prints this one.
            tokens = sample(_next_logits(model, current[:, None], cache))
            mx.async_eval(tokens)
        new = {row: token for row, token in enumerate(current.tolist()) if row in running}
        yield new
        running -= {row for row, token in new.items() if token in stops}
        if not running:
            break
    # Other ranks wait for this one's part in the step that was started.
    mx.eval(tokens)


def beam_search(
    model: nn.Module,
    logits: mx.array,
    cache: list[Any],
    reorder: Callable[[list[Any], mx.array], Any],
    beams: int,
    stops: Collection[int],
    max_tokens: int,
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
        reorder(cache, mx.array(parents))
        logits = _next_logits(model, mx.array([reply[-1:] for _, reply in running]), cache)
    return finished[0][1]
