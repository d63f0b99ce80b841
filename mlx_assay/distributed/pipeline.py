"""Pipeline parallel: each rank runs its layers, and hands the hidden states to the next."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.distributed.ranks import Ranks, exchanged
from mlx_assay.models.parts.model import Part

_DTYPES = (mx.float32, mx.bfloat16, mx.float16)


class Pipeline(nn.Module):
    def __init__(self, part: Part, ranks: Ranks) -> None:
        super().__init__()
        self.part, self.ranks = part, ranks
        self.args, self.model_type, self.span, self.depth = part.args, part.model_type, part.span, part.depth

    def __call__(self, inputs: mx.array, cache: list[Any] | None = None, **images: Any) -> mx.array:
        """Ids `[batch, tokens]` to float32 logits `[batch, tokens, vocabulary]`, the same on every rank.

        States move at once. A rank that dropped its logits would otherwise never send, and a GPU that
        waits for another machine in the middle of a graph times out.
        """
        rank, held = self.ranks.rank, self.part.held
        result = self.part(inputs, cache, **images) if held.is_first else self.part(_receive(rank - 1), cache)
        if held.is_last:
            logits = result.astype(mx.float32)
        else:
            _send(result, rank + 1)
            logits = mx.zeros((*inputs.shape, self.args.vocab_size))
        # MLX has no broadcast, and adding zeros is exact.
        return exchanged(mx.distributed.all_sum, logits)

    @property
    def layers(self) -> list[nn.Module]:
        return self.part.layers

    def make_cache(self) -> list[Any]:
        return self.part.make_cache()


def _send(hidden: mx.array, rank: int) -> None:
    """The dtype and the shape go first, since `recv` takes any bytes for what it was told to expect."""
    mx.eval(hidden)
    for message in (mx.array([_DTYPES.index(hidden.dtype), *hidden.shape]), hidden):
        mx.eval(mx.distributed.send(message, rank))


def _receive(rank: int) -> mx.array:
    dtype, *shape = mx.distributed.recv((4,), mx.int32, rank).tolist()
    hidden = mx.distributed.recv(shape, _DTYPES[dtype], rank)
    mx.eval(hidden)
    return hidden
