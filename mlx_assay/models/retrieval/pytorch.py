"""The PyTorch reference: transformers' network, and then sentence-transformers' own modules."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.formats.sentence import (
    ENCODERS,
    MODULES,
    PIPELINE,
    TASK,
    SentenceSteps,
    learned_positions,
)
from mlx_assay.checkpoint.quantized import without_quantization
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.models.retrieval.decoders import QWEN_PROMPT
from mlx_assay.upstream import sentence_transformers as modules
from mlx_assay.upstream.transformers.classes import parsed_config

Reader = Callable[[Sequence[Any], str], dict[str, np.ndarray]]
"""From texts, or pairs of a query and a document, and a prompt, to the model's inputs."""
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def network(checkpoint: Checkpoint) -> Any:
    """transformers' model, with whatever weights its class starts from."""
    values = {key: value for key, value in checkpoint.config.items() if key not in (TASK, PIPELINE)}
    config = parsed_config(without_quantization(values) | (checkpoint.declared or {}))
    if checkpoint.config[TASK] == "embedding":
        auto = transformers.AutoModel
    elif checkpoint.config["model_type"] in ENCODERS:
        auto, config.num_labels = transformers.AutoModelForSequenceClassification, 1
    else:
        auto = transformers.AutoModelForCausalLM
    return auto.from_config(config, trust_remote_code=False, dtype=torch.float32)


def text_reader(checkpoint: Checkpoint) -> Reader:
    """sentence-transformers' own prompting, truncation and padding. Qwen's first rerankers have none."""
    steps, config = SentenceSteps.of(checkpoint.config), checkpoint.config
    if steps.wording == "qwen":
        return partial(_as_qwen_asks, load_tokenizer(checkpoint.folder()), steps.max_tokens)
    with init_empty_weights(include_buffers=False):
        skeleton = network(checkpoint)
    kind = "sequence-classification" if config["model_type"] in ENCODERS else "text-generation"
    kind = "feature-extraction" if config[TASK] == "embedding" else kind
    module = modules.text_module(
        checkpoint.folder(), skeleton, None if MODULES in checkpoint.source.files else kind
    )
    # Past its table of positions, it would raise.
    module.max_seq_length = min(module.max_seq_length, learned_positions(config) or module.max_seq_length)

    def read(texts: Sequence[Any], prompt: str) -> dict[str, np.ndarray]:
        features = module.preprocess(list(texts), prompt=prompt or None)
        return {name: features[name].numpy() for name in _INPUTS if name in features}

    return read


def _as_qwen_asks(tokenizer: Any, most: int, pairs: Sequence[Any], prompt: str) -> dict[str, np.ndarray]:
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    before, after = encode(QWEN_PROMPT.before), encode(QWEN_PROMPT.after)
    bodies = (encode(QWEN_PROMPT.body.format(prompt or QWEN_PROMPT.instruction, *pair)) for pair in pairs)
    rows = [before + body[: most - len(before + after)] + after for body in bodies]
    return dict(tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="np"))


def reference_model(checkpoint: Checkpoint) -> Any:
    """Its result is `{"embeddings": [texts, width]}`, or `{"scores": [pairs]}` before their activation."""
    model, pipeline = network(checkpoint), SentenceSteps.of(checkpoint.config)
    inner = model.forward

    def scores(use_cache: bool = False, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        if not pipeline.answers:
            return {"scores": inner(**inputs).logits[:, 0]}
        logits = inner(**inputs, use_cache=False, logits_to_keep=1).logits
        return {"scores": modules.logit_score(*pipeline.answers)({"causal_logits": logits})["scores"][:, 0]}

    if checkpoint.config[TASK] == "reranking":
        model.forward = scores
        return model

    folder, model.pooler = checkpoint.folder(), None
    steps = [modules.pooling(folder, pipeline.pooling_path, model.config.hidden_size)]
    for step in pipeline.dense:
        steps.append(modules.dense_without_weights(folder, step.path))
        model.add_module(step.path, steps[-1])
    steps += [modules.normalize()] * pipeline.normalizes
    model.config.use_cache = False

    def embeddings(use_cache: bool = False, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        features = {"token_embeddings": inner(**inputs).last_hidden_state, **inputs}
        for step in steps:
            features = step(features)
        return {"embeddings": features["sentence_embedding"][:, : pipeline.dimensions]}

    model.forward = embeddings
    return model
