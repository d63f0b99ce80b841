"""ModernBERT (Warner et al., arXiv 2412.13663): RoPE, gated MLPs, and a window in most layers."""

from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.formats.sentence import TASK
from mlx_assay.models.attention import Mask, split_heads
from mlx_assay.models.decoder import activation
from mlx_assay.models.family import SMALL_ERROR, Deviation
from mlx_assay.models.retrieval.base import (
    Parts,
    Retriever,
    Weights,
    attended,
    attention_mask,
    head_count,
    pooled,
)
from mlx_assay.upstream.source_text import transformers_defaults

_KEYS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"),
    *("norm_eps", "norm_bias", "attention_bias", "mlp_bias", "local_attention", "hidden_activation"),
    *("classifier_pooling", "classifier_activation", "classifier_bias"),
)
_THETAS = {
    "global_rope_theta": ("full_attention", 160_000.0),
    "local_rope_theta": ("sliding_attention", 10_000.0),
}
_PERIOD = "global_attn_every_n_layers"


def _norm(config: Config) -> nn.LayerNorm:
    return nn.LayerNorm(config["hidden_size"], float(config["norm_eps"]), bias=bool(config["norm_bias"]))


class ModernLayer(nn.Module):
    def __init__(self, config: Config, number: int) -> None:
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.n_heads, self.activate = head_count(config), activation(config["hidden_activation"])
        self.is_local = bool(number % config[_PERIOD])
        self.theta = float(config["local_rope_theta" if self.is_local else "global_rope_theta"])
        self.attn_norm = _norm(config) if number else nn.Identity()
        bias = bool(config["attention_bias"])
        self.attn = Parts(Wqkv=nn.Linear(width, 3 * width, bias), Wo=nn.Linear(width, width, bias))
        self.mlp_norm, bias = _norm(config), bool(config["mlp_bias"])
        self.mlp = Parts(Wi=nn.Linear(width, 2 * inner, bias), Wo=nn.Linear(inner, width, bias))

    def __call__(self, x: mx.array, mask: Mask) -> mx.array:
        fused = mx.split(self.attn.Wqkv(self.attn_norm(x)), 3, axis=-1)
        queries, keys, values = (split_heads(part, self.n_heads) for part in fused)
        rope = nn.RoPE(keys.shape[-1], base=self.theta)
        x = x + self.attn.Wo(attended(rope(queries), rope(keys), values, mask))
        activated, gate = mx.split(self.mlp.Wi(self.mlp_norm(x)), 2, axis=-1)
        return x + self.mlp.Wo(self.activate(activated) * gate)


class ModernBert(Retriever):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config = _with_defaults(config)
        width, self.reach = config["hidden_size"], config["local_attention"] // 2
        self.embeddings = Parts(tok_embeddings=nn.Embedding(config["vocab_size"], width), norm=_norm(config))
        self.layers = [ModernLayer(config, number) for number in range(config["num_hidden_layers"])]
        self.final_norm = _norm(config)
        if self.reranks:
            self.head_pooling, self.activate = (
                config["classifier_pooling"],
                activation(config["classifier_activation"]),
            )
            self.head = Parts(
                dense=nn.Linear(width, width, bool(config["classifier_bias"])), norm=_norm(config)
            )
            self.classifier = nn.Linear(width, 1)

    def states(self, ids: mx.array, real: mx.array, types: mx.array | None) -> mx.array:
        x = self.embeddings.norm(self.embeddings.tok_embeddings(ids))
        whole, local = attention_mask(real), attention_mask(real, reach=self.reach)
        for layer in self.layers:
            x = layer(x, local if layer.is_local else whole)
        return self.final_norm(x)

    def score(self, states: mx.array, real: mx.array) -> mx.array:
        vectors = self.head.dense(pooled(states, real, self.head_pooling))
        return self.classifier(self.head.norm(self.activate(vectors)))[:, 0]

    def sanitize(self, weights: Weights) -> Weights:
        renamed = {name.removeprefix("model."): w for name, w in self.with_dense_placed(weights).items()}
        unused = tuple(f"{part}." for part in ("decoder", "head", "classifier") if part not in self)
        return {name: weight for name, weight in renamed.items() if not name.startswith(unused)}


def _with_defaults(config: Config) -> Config:
    """As mlx-vlm reads it, which knows only the keys of transformers 4."""
    defaults = transformers_defaults("modernbert")
    usual = {key: defaults[key] for key in _KEYS} | {key: theta for key, (_, theta) in _THETAS.items()}
    return usual | {_PERIOD: 3} | config


def spelled_modernbert(config: Config) -> Config:
    config = config | {key: value for key, value in _with_defaults(config).items() if key not in config}
    for key, (kind, _) in _THETAS.items():
        rope = (config.get("rope_parameters") or {}).get(kind) or {}
        if rope.get("rope_type", "default") != "default" or config.get("rope_scaling"):
            raise ValueError("mlx-vlm has no RoPE scaling for it")
        config[key] = rope.get("rope_theta") or config[key] or config["global_rope_theta"]
    if kinds := config.get("layer_types"):
        period = config[_PERIOD] = [*kinds[1:], "full_attention"].index("full_attention") + 1
        if kinds != ["sliding_attention" if n % period else "full_attention" for n in range(len(kinds))]:
            raise ValueError("mlx-vlm needs a full-attention layer first, and then at even intervals")
    return config


def activation_names(config: Config) -> tuple[str, str]:
    """The functions of mlx.nn in its MLPs and in its head."""
    config, names = _with_defaults(config), ("gelu", "gelu_approx", "relu", "silu")
    hidden, head = (
        next(name for name in names if getattr(nn, name) is activation(config[key]))
        for key in ("hidden_activation", "classifier_activation")
    )
    return hidden, head


def modernbert_deviations(config: Config) -> Iterator[Deviation]:
    wanted = _with_defaults(config)["hidden_activation"]
    if activation(wanted) is not nn.gelu_approx or config.get(TASK) == "reranking":
        words = f"runs GELU's tanh form in place of {wanted}, unless the card's snippet is used"
        yield Deviation("gelu-form", "mlx-vlm", words, tolerance=SMALL_ERROR if wanted == "gelu" else None)
