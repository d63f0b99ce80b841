"""Give tensors the names that an mlx-vlm model has for them, where its own `sanitize` falls short."""

from collections import defaultdict
from collections.abc import Sequence

import mlx.core as mx

# Versions of transformers add and remove these levels, and mlx-vlm knows some of the versions.
_WRAPPERS = {"model", "vision_model", "language_model"}


def with_model_names(
    weights: dict[str, mx.array], names: Sequence[str], *, tied: bool
) -> dict[str, mx.array]:
    """A stray tensor takes the one free name that differs from its own only by wrappers."""
    free = defaultdict(list)
    for name in names:
        if name not in weights:
            free[_core(name)].append(name)
    weights, known = dict(weights), set(names)
    for name in [name for name in weights if name not in known]:
        if len(free[_core(name)]) == 1:
            weights[free[_core(name)].pop()] = weights.pop(name)
    if tied:
        _settle_head(weights, names)
    return weights


def _core(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _settle_head(weights: dict[str, mx.array], names: Sequence[str]) -> None:
    """Some definitions always have a head, and some sources store a tied one."""
    embeddings = [name for name in weights if _core(name) == "embed_tokens.weight"]
    heads = [name for name in names if _core(name) == "lm_head.weight"]
    if not heads:
        for name in [name for name in weights if _core(name) == "lm_head.weight"]:
            del weights[name]
    elif embeddings:
        weights.setdefault(heads[0], weights[embeddings[0]])
