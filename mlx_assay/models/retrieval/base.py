"""What every embedding model and reranker has around its network."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.formats.sentence import TASK, SentenceSteps

Weights = dict[str, mx.array]


def pooled(states: mx.array, real: mx.array, mode: str) -> mx.array:
    """`[texts, tokens, width]` to float32 `[texts, width]`. `real` is false for padding, on either side."""
    states, rows = states.astype(mx.float32), mx.arange(len(real))
    if mode == "mean":
        return mx.where(real[..., None], states, 0).sum(1) / real.sum(1, keepdims=True)
    if mode == "max":
        return mx.where(real[..., None], states, -mx.inf).max(1)
    if mode == "cls":
        return states[rows, real.argmax(1)]
    return states[rows, real.shape[1] - 1 - real[:, ::-1].argmax(1)]


def attention_mask(
    real: mx.array, *, causal: bool = False, reach: int | None = None
) -> mx.array | str | None:
    """Which keys each token sees, up to `reach` places away. Padding sees itself, so that it stays finite."""
    length = real.shape[1]
    if (reach is None or reach >= length) and real.all():
        return "causal" if causal else None
    distance = mx.arange(length)[:, None] - mx.arange(length)
    reach = length if reach is None else reach
    near = (distance <= reach) & (distance >= (0 if causal else -reach))
    return (near & real[:, None, None]) | (distance == 0)


class Retriever(nn.Module):
    """A subclass gives the tokens' `states`, and a reranker's `score`."""

    states: Callable[..., mx.array]
    score: Callable[..., mx.array]

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.reranks, self.pipeline = config.get(TASK) == "reranking", SentenceSteps.of(config)
        if steps := self.pipeline.dense:
            self.dense = [nn.Linear(step.inputs, step.outputs, bias=step.bias) for step in steps]

    def __call__(
        self,
        input_ids: mx.array,
        attention_mask: mx.array | None = None,
        token_type_ids: mx.array | None = None,
    ) -> mx.array:
        """The vectors `[texts, width]`, or a reranker's scores `[pairs]` before their activation."""
        real = mx.ones(input_ids.shape, mx.bool_) if attention_mask is None else attention_mask != 0
        states = self.states(input_ids, real, token_type_ids)
        if self.reranks:
            return self.score(states, real)
        vectors = pooled(states, real, self.pipeline.pooling)
        for number, step in enumerate(self.pipeline.dense):
            vectors = self.dense[number](vectors)
            vectors = getattr(nn, step.activation)(vectors) if step.activation else vectors
        if self.pipeline.normalizes:
            vectors = vectors / mx.maximum(mx.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        return vectors[:, : self.pipeline.dimensions]

    def outputs(self, **inputs: mx.array) -> dict[str, mx.array]:
        return {"scores" if self.reranks else "embeddings": self(**inputs)}

    def with_dense_placed(self, weights: Weights) -> Weights:
        """Dense modules go into the model's own file, under the names that mlx-vlm and Swift give them."""
        # A decoder that was saved without its base prefix has had that put before every name.
        places = {
            f"{prefix}{step.path}.linear": f"dense.{number}"
            for number, step in enumerate(self.pipeline.dense)
            for prefix in ("", "model.")
        }
        parts = ((*name.rpartition("."), weight) for name, weight in weights.items())
        return {places.get(module, module) + dot + last: weight for module, dot, last, weight in parts}


class Parts(nn.Module):
    """A level of a checkpoint's names that computes nothing."""

    def __init__(self, **modules: nn.Module | list[nn.Module]) -> None:
        super().__init__()
        for name, module in modules.items():
            self[name] = module


def attended(queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array | str | None) -> mx.array:
    """Each is `[texts, heads, tokens, size]`. The result is `[texts, tokens, heads × size]`."""
    mixed = mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=keys.shape[-1] ** -0.5, mask=mask
    )
    return mixed.swapaxes(1, 2).flatten(-2)


def head_count(config: Config) -> int:
    if config["hidden_size"] % (heads := config["num_attention_heads"]):
        raise ValueError("num_attention_heads must divide hidden_size")
    return heads
