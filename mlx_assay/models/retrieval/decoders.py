"""Qwen3 and Gemma 3 as embedding models, and Qwen3 as a reranker. The layers are mlx-lm's."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.formats.sentence import DenseStep, SentenceSteps
from mlx_assay.checkpoint.tied import TIE
from mlx_assay.models.family import Deviation
from mlx_assay.models.retrieval.base import Retriever, Weights, attention_mask, pooled
from mlx_assay.models.text.stock import build_stock_model


class QwenPrompt(NamedTuple):
    """What Qwen's rerankers were trained on. The first ones have it only in their cards."""

    before: str = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
        'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    )
    body: str = "<Instruct>: {}\n<Query>: {}\n<Document>: {}"
    after: str = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    instruction: str = "Given a web search query, retrieve relevant passages that answer the query"


QWEN_PROMPT = QwenPrompt()


def is_causal(config: Config) -> bool:
    return not config.get("use_bidirectional_attention") and config.get("is_causal") is not False


def window_reach(config: Config) -> int:
    """How many places away one of Gemma's windowed layers sees."""
    window = config.get("sliding_window") or 4096
    return window - 1 if is_causal(config) else window // 2


class DecoderRetriever(Retriever):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        is_gemma = config["model_type"] == "gemma3_text"
        if not is_gemma and (
            not is_causal(config) or "sliding_attention" in (config.get("layer_types") or ())
        ):
            raise ValueError("mlx-vlm runs it only with causal attention, and no window")
        self.is_causal, self.reach = is_causal(config), window_reach(config) if is_gemma else None
        self.scale = math.sqrt(config["hidden_size"]) if is_gemma else 1.0
        self.model = build_stock_model(config).model
        if self.reranks and not config.get(TIE):
            self.lm_head = nn.Linear(config["hidden_size"], config["vocab_size"], bias=False)
        if any(token >= config["vocab_size"] for token in self.pipeline.answers):
            raise ValueError("the tokens that give its score are past vocab_size")

    def states(self, ids: mx.array, real: mx.array, types: mx.array | None) -> mx.array:
        x = self.model.embed_tokens(ids) * self.scale
        whole, local = (
            attention_mask(real, causal=self.is_causal, reach=each) for each in (None, self.reach)
        )
        for layer in self.layers:
            x = layer(x, local if getattr(layer.self_attn, "is_sliding", False) else whole)
        return self.model.norm(x)

    def score(self, states: mx.array, real: mx.array) -> mx.array:
        head = self.lm_head if "lm_head" in self else self.model.embed_tokens.as_linear
        logits, (yes, *no) = head(pooled(states, real, "lasttoken")), self.pipeline.answers
        return logits[:, yes] - logits[:, no[0]] if no else logits[:, yes]

    @property
    def layers(self) -> list[nn.Module]:
        return self.model.layers

    def sanitize(self, weights: Weights) -> Weights:
        placed = {
            name.removeprefix("language_model."): w for name, w in self.with_dense_placed(weights).items()
        }
        return {
            f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name: weight
            for name, weight in placed.items()
            if "lm_head" in self or not name.startswith("lm_head.")
        }


def has_gemmas_dense(config: Config) -> bool:
    """Whether its Dense modules are the two that mlx-vlm and Swift build for Gemma."""
    steps, width = SentenceSteps.of(config).dense, config["hidden_size"]
    sizes = ((width, 4 * width), (4 * width, width))
    wanted = tuple(DenseStep(step.path, *size, False, "") for step, size in zip(steps, sizes, strict=False))
    return config["model_type"] == "gemma3_text" and len(steps) == 2 and steps == wanted


def gemma_deviations(config: Config) -> Iterator[Deviation]:
    unless = "unless the card's snippet is used"
    if is_causal(config):
        yield Deviation("causal", "mlx-vlm", f"lets each token see those after it, {unless}")
    elif (reach := window_reach(config)) + 1 < SentenceSteps.of(config).max_tokens:
        words = f"ignores the sliding window past {reach + 1:,} tokens, {unless}"
        yield Deviation("sliding-window", "mlx-vlm", words)
