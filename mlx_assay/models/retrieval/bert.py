"""BERT (Devlin et al., arXiv 1810.04805) and XLM-RoBERTa, which counts its positions in another way."""

import re

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Config
from mlx_assay.models.attention import Mask, split_heads
from mlx_assay.models.decoder import activation
from mlx_assay.models.retrieval.base import Parts, Retriever, Weights, attended, attention_mask, head_count
from mlx_assay.upstream.source_text import transformers_defaults

_KEYS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"),
    *("max_position_embeddings", "type_vocab_size", "layer_norm_eps", "pad_token_id", "hidden_act"),
)
# mlx-vlm knows each of these functions by one name.
_SAME_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "swish": "silu"}
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}


def _norm(config: Config) -> nn.LayerNorm:
    return nn.LayerNorm(config["hidden_size"], float(config["layer_norm_eps"]))


class BertEmbeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config["hidden_size"]
        self.padding = config["pad_token_id"] if config["model_type"] == "xlm-roberta" else None
        self.word_embeddings = nn.Embedding(config["vocab_size"], width)
        self.position_embeddings = nn.Embedding(config["max_position_embeddings"], width)
        self.token_type_embeddings = nn.Embedding(config["type_vocab_size"], width)
        self.LayerNorm = _norm(config)

    def __call__(self, ids: mx.array, types: mx.array | None) -> mx.array:
        positions = mx.arange(ids.shape[1])
        if self.padding is not None:
            counted = (ids != self.padding).astype(mx.int32)
            positions = counted.cumsum(1) * counted + self.padding
        words = self.word_embeddings(ids)
        kinds = self.token_type_embeddings(mx.zeros_like(ids) if types is None else types)
        return self.LayerNorm(words + kinds + self.position_embeddings(positions))


class BertLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.n_heads, self.activate = head_count(config), activation(config["hidden_act"])
        self.attention = Parts(output=Parts(dense=nn.Linear(width, width), LayerNorm=_norm(config)))
        self.attention["self"] = Parts(
            **{name: nn.Linear(width, width) for name in ("query", "key", "value")}
        )
        self.intermediate = Parts(dense=nn.Linear(width, inner))
        self.output = Parts(dense=nn.Linear(inner, width), LayerNorm=_norm(config))

    def __call__(self, x: mx.array, mask: Mask) -> mx.array:
        own, after = self.attention["self"], self.attention.output
        queries, keys, values = (
            split_heads(each(x), self.n_heads) for each in (own.query, own.key, own.value)
        )
        x = after.LayerNorm(x + after.dense(attended(queries, keys, values, mask)))
        return self.output.LayerNorm(x + self.output.dense(self.activate(self.intermediate.dense(x))))


class Bert(Retriever):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config = spelled_bert(config)
        if config.get("position_embedding_type") not in (None, "absolute") or config.get("is_decoder"):
            raise ValueError("mlx-vlm runs it only as an encoder, with absolute positions")
        width = config["hidden_size"]
        self.embeddings = BertEmbeddings(config)
        self.encoder = Parts(layer=[BertLayer(config) for _ in range(config["num_hidden_layers"])])
        if self.reranks and config["model_type"] == "xlm-roberta":
            self.classifier = Parts(dense=nn.Linear(width, width), out_proj=nn.Linear(width, 1))
            return
        # No embedding uses it, but Swift's loader demands it. `sanitize` drops it if the weights lack it.
        self.pooler = Parts(dense=nn.Linear(width, width))
        if self.reranks:
            self.classifier = nn.Linear(width, 1)

    def states(self, ids: mx.array, real: mx.array, types: mx.array | None) -> mx.array:
        x, mask = self.embeddings(ids, types), attention_mask(real)
        for layer in self.layers:
            x = layer(x, mask)
        return x

    def score(self, states: mx.array, real: mx.array) -> mx.array:
        if "pooler" in self:
            return self.classifier(mx.tanh(self.pooler.dense(states[:, 0])))[:, 0]
        return self.classifier.out_proj(mx.tanh(self.classifier.dense(states[:, 0])))[:, 0]

    @property
    def layers(self) -> list[nn.Module]:
        return self.encoder.layer

    def quant_predicate(self, path: str, module: nn.Module) -> bool:
        """These two tables are small, and an error in one of their rows is in every text."""
        return not path.endswith(("position_embeddings", "token_type_embeddings"))

    def sanitize(self, weights: Weights) -> Weights:
        renamed = {}
        for name, weight in self.with_dense_placed(weights).items():
            name = re.sub(r"^(bert|roberta)\.", "", name)
            renamed[re.sub(r"(gamma|beta)$", lambda old: _OLD_NAMES[old[0]], name)] = weight
        if not self.reranks and "pooler.dense.weight" not in renamed:
            self.pop("pooler", None)
        heads = [f"{part}." for part in ("cls", "lm_head", "pooler", "classifier") if part not in self]
        unused = (*heads, "embeddings.position_ids", "embeddings.token_type_ids")
        return {name: weight for name, weight in renamed.items() if not name.startswith(unused)}


def spelled_bert(config: Config) -> Config:
    """With transformers' defaults written in, since mlx-vlm's and Swift's differ."""
    defaults = transformers_defaults(config["model_type"])
    config = config | {key: defaults[key] for key in _KEYS if config.get(key) is None}
    return config | {"hidden_act": _SAME_ACTIVATIONS.get(config["hidden_act"], config["hidden_act"])}
