"""The decoder that our language models share: its sizes, attention, layers and head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.activations import swiglu
from mlx_lm.models.cache import KVCache

from mlx_assay.checkpoint import Config
from mlx_assay.errors import InputError
from mlx_assay.models.attention import Mask, attend, causal_mask, join_heads, split_heads
from mlx_assay.models.rope import Rope

_ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    "silu": nn.silu,
    "swish": nn.silu,
    "gelu": nn.gelu,
    "gelu_new": nn.gelu_approx,
    "gelu_fast": nn.gelu_approx,
    "gelu_pytorch_tanh": nn.gelu_approx,
    "quick_gelu": nn.gelu_fast_approx,
    "relu": nn.relu,
    "relu2": nn.relu2,
}


def activation(name: str) -> Callable[[mx.array], mx.array]:
    if name not in _ACTIVATIONS:
        raise ValueError(f"hidden_act is {name!r}, and must be one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def gated(name: str) -> Callable[[mx.array, mx.array], mx.array]:
    """The function `(gate, up) -> activation(gate) * up`."""
    activate = activation(name)
    return swiglu if activate is nn.silu else lambda gate, up: activate(gate) * up


@dataclass(frozen=True)
class Args:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    hidden_act: str
    tie_word_embeddings: bool
    sliding_window: int | None
    rope: Rope

    @classmethod
    def of(cls, config: Config) -> "Args":
        def size(key: str, default: int | None = None) -> int:
            value = default if config.get(key) is None else config[key]
            if type(value) is not int or value < 1:
                raise ValueError(f"{key} must be a positive whole number, and is {value!r}")
            return value

        hidden, heads = size("hidden_size"), size("num_attention_heads")
        kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
        if heads % kv_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        return cls(
            model_type=config["model_type"],
            vocab_size=size("vocab_size"),
            hidden_size=hidden,
            intermediate_size=size("intermediate_size"),
            num_hidden_layers=size("num_hidden_layers"),
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=head_dim,
            rms_norm_eps=float(config["rms_norm_eps"]),
            hidden_act=config.get("hidden_act", "silu"),
            tie_word_embeddings=bool(config.get("tie_word_embeddings")),
            sliding_window=size("sliding_window") if config.get("sliding_window") else None,
            rope=Rope(config, head_dim),
        )


class SelfAttention(nn.Module):
    """Grouped-query attention. A subclass makes the projections, `o_proj` among them."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.n_heads, self.n_kv_heads = args.num_attention_heads, args.num_key_value_heads
        self.head_dim = args.head_dim
        self.scale = args.head_dim**-0.5
        self.rope = args.rope

    def project(self, x: mx.array) -> list[mx.array]:
        """Queries, keys and values, each `[batch, tokens, its heads × head size]`."""
        raise NotImplementedError

    def __call__(self, x: mx.array, mask: Mask = None, cache: Any = None) -> mx.array:
        queries, keys, values = self.project(x)
        offset, sets = 0 if cache is None else cache.offset, getattr(cache, "rope_sets", None)
        queries = self.rope(split_heads(queries, self.n_heads), offset, sets)
        keys = self.rope(split_heads(keys, self.n_kv_heads), offset, sets)
        values = split_heads(values, self.n_kv_heads)
        return self.o_proj(join_heads(attend(queries, keys, values, cache, scale=self.scale, mask=mask)))


class Layer(nn.Module):
    def __init__(self, args: Args, self_attn: SelfAttention, mlp: nn.Module, window: int | None) -> None:
        super().__init__()
        self.window = window
        self.input_layernorm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.mlp = mlp

    def __call__(self, x: mx.array, mask: Mask = None, cache: Any = None) -> mx.array:
        x = x + self.self_attn(self.input_layernorm(x), mask, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, args: Args, layers: list[nn.Module], norm: Callable[..., nn.Module]) -> None:
        super().__init__()
        self.args = args
        self.embed_tokens = nn.Embedding(args.vocab_size, args.hidden_size)
        self.layers = layers
        self.norm = norm(args.hidden_size, args.rms_norm_eps)

    def __call__(
        self, inputs: mx.array, cache: list[Any] | None = None, input_embeddings: mx.array | None = None
    ) -> mx.array:
        embeddings = self.embed_tokens(inputs) if input_embeddings is None else input_embeddings
        hidden = self.run_layers(self.tokens_to_run(embeddings, cache), cache)
        return self.norm(hidden[:, -embeddings.shape[1] :])

    def run_layers(self, hidden: mx.array, cache: list[Any] | None = None) -> mx.array:
        """`[batch, tokens, hidden]` through every layer in `self.layers`."""
        pairs = list(zip(self.layers, cache or [None] * len(self.layers), strict=True))
        cache_by_window = {layer.window: layer_cache for layer, layer_cache in pairs}
        masks = {window: causal_mask(hidden, held, window) for window, held in cache_by_window.items()}
        for layer, layer_cache in pairs:
            hidden = layer(hidden, masks[layer.window], layer_cache)
        return hidden

    def crosses_limit(self, tokens: int, cache: list[Any] | None) -> bool:
        """Whether these further tokens take a cached sequence from LongRoPE's short factors to its long."""
        limit = self.args.rope.limit
        if limit is None or _is_told_of_rope(cache):
            return False
        return any(0 < held <= limit < held + tokens for held in _lengths(cache))

    def tokens_to_run(self, embeddings: mx.array, cache: list[Any] | None) -> mx.array:
        """The new embeddings or, at LongRoPE's limit, the whole sequence, with the cache emptied for it.

        The long factors change every position of every layer, so that nothing cached stays right. Until
        then the sequence's embeddings are kept on the first layer's cache.
        """
        limit, tokens = self.args.rope.limit, embeddings.shape[1]
        if limit is None or not cache or cache[0] is None or _is_told_of_rope(cache):
            return embeddings
        first, lengths = cache[0], _lengths(cache)
        held = first.offset if isinstance(first.offset, int) else first.size()
        earlier = getattr(first, "embeddings", None) if held else embeddings[:, :0]
        sequence = None
        if earlier is not None and earlier.shape[1] >= held and len(earlier) == len(embeddings):
            sequence = mx.concatenate([earlier[:, :held], embeddings], axis=1)
        first.embeddings = sequence if min(lengths) + tokens <= limit else None
        if not self.crosses_limit(tokens, cache):
            # The slice has the joined array evaluated now, so that joins do not pile up until the limit.
            return embeddings if sequence is None else sequence[:, held:]
        if sequence is None or not all(layer_cache.trim(held) == held for layer_cache in cache):
            raise InputError(
                f"Past {limit:,} tokens this model must read its whole prompt again, which this cache does "
                "not allow. Give the prompt as text, with a new cache."
            )
        return sequence


def own_rope(model: nn.Module) -> Rope | None:
    """The RoPE of a model that is built on our decoder. A stock definition gives None."""
    rope = getattr(getattr(model, "args", None), "rope", None)
    return rope if isinstance(rope, Rope) else None


def _is_told_of_rope(cache: list[Any] | None) -> bool:
    """A caller that names each row's RoPE set also reads a row again when that set changes."""
    return bool(cache and getattr(cache[0], "rope_sets", None))


def _lengths(cache: list[Any] | None) -> list[int]:
    """The tokens that each row holds, without padding."""
    offset = cache[0].offset if cache and cache[0] is not None else 0
    return [offset] if isinstance(offset, int) else offset.tolist()


class CausalLM(nn.Module):
    def __init__(
        self, args: Args, layers: list[nn.Module], norm: Callable[..., nn.Module] = nn.RMSNorm
    ) -> None:
        super().__init__()
        self.args = args
        self.model_type = args.model_type
        self.model = Decoder(args, layers, norm)
        if not args.tie_word_embeddings:
            self.lm_head = nn.Linear(args.hidden_size, args.vocab_size, bias=False)

    def __call__(
        self, inputs: mx.array, cache: list[Any] | None = None, input_embeddings: mx.array | None = None
    ) -> mx.array:
        """Ids `[batch, tokens]` to logits `[batch, tokens, vocabulary]`."""
        return self.head(self.model(inputs, cache, input_embeddings))

    def head(self, hidden: mx.array) -> mx.array:
        return self.lm_head(hidden) if "lm_head" in self else self.model.embed_tokens.as_linear(hidden)

    @property
    def layers(self) -> list[nn.Module]:
        return self.model.layers

    def make_cache(self) -> list[KVCache]:
        """A window is a mask over a plain cache, which can then be trimmed, quantized and saved."""
        return [KVCache() for _ in self.layers]

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return {
            name: weight
            for name, weight in weights.items()
            if "rotary_emb." not in name and ("lm_head" in self or not name.startswith("lm_head."))
        }
