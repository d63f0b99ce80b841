"""An mlx-vlm model, wrapped so that it is called, and takes its tensors, as our own models do."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_vlm import utils
from mlx_vlm.models.base import InputEmbeddingsFeatures
from mlx_vlm.models.cache import make_prompt_cache

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.text import read_json
from mlx_assay.errors import InputError
from mlx_assay.models.cpu_layers import expand_to_float32
from mlx_assay.models.fixes import fixes_for, regrouped
from mlx_assay.upstream.mlx_vlm.models import open_definition, prompt_logits, sanitized
from mlx_assay.upstream.transformers.source import core_name


def build_model(config: Config) -> nn.Module:
    """A subclass of the stock model, so that every parameter keeps its path."""
    definition, settings, parts = open_definition(config)
    text: Config = config.get("text_config") or config.get("llm_config") or {}
    tied = any(section.get("tie_word_embeddings") for section in (config, text))
    fixes = fixes_for(config["model_type"])

    class Model(definition.Model):  # type: ignore[name-defined]
        def __call__(self, inputs: mx.array, cache: list[Any] | None = None, **seen: Any) -> mx.array:
            """Ids `[batch, tokens]`, with `pixel_values` and the processor's other arrays, to logits."""
            language = super().__call__ if self.language_model is self else self.language_model
            seen = regrouped(config, seen | {"input_ids": inputs})
            return prompt_logits(self, language, mx.array(seen.pop("input_ids")), cache, seen)

        def get_input_embeddings(self, ids: mx.array, pixels: mx.array | None = None, **seen: Any) -> Any:
            if fixes.embed_images and pixels is not None:
                return InputEmbeddingsFeatures(fixes.embed_images(self, config, ids, pixels, **seen))
            features = super().get_input_embeddings(ids, pixels, **seen)
            fixes.mend_features(self, config, ids, features)
            return features

        def make_cache(self) -> list[Any]:
            language = definition.Model(settings) if self.language_model is self else self.language_model
            return make_prompt_cache(language)

        def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
            return _with_model_names(sanitized(weights, super(), *parts), names, tied=tied)

    model = Model(settings)
    fixes.mend_model(model)
    names = [name for name, _ in tree_flatten(model.parameters())]
    return model


def _with_model_names(
    weights: dict[str, mx.array], names: Sequence[str], *, tied: bool
) -> dict[str, mx.array]:
    """A stray tensor takes the one free name that differs from its own only by wrappers."""
    free = defaultdict(list)
    for name in names:
        if name not in weights:
            free[core_name(name)].append(name)
    weights, known = dict(weights), set(names)
    for name in [name for name in weights if name not in known]:
        if len(free[core_name(name)]) == 1:
            weights[free[core_name(name)].pop()] = weights.pop(name)
        # SigLIP's pooling head. A language model takes the patches' states from before it.
        elif re.match(r"vision_tower\.head\.", core_name(name)):
            del weights[name]
    if tied:
        _settle_head(weights, names)
    return weights


def _settle_head(weights: dict[str, mx.array], names: Sequence[str]) -> None:
    """Some definitions always have a head, and some sources store a tied one."""
    embeddings = [name for name in weights if core_name(name) == "embed_tokens.weight"]
    heads = [name for name in names if core_name(name) == "lm_head.weight"]
    if not heads:
        for name in [name for name in weights if core_name(name) == "lm_head.weight"]:
            del weights[name]
    elif embeddings:
        weights.setdefault(heads[0], weights[embeddings[0]])


def unmodified_logits(folder: Path, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """Float32 logits `[batch, tokens, vocabulary]` from mlx-vlm's own class, with none of our fixes."""
    config = read_json(folder / CONFIG)
    inputs = regrouped(config, inputs)
    try:
        model = expand_to_float32(utils.load_model(folder, lazy=True))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"mlx-vlm cannot open {folder}: {cause}") from error
    seen = {name: value for name, value in inputs.items() if name != "input_ids"}
    logits = prompt_logits(model, model.language_model, mx.array(inputs["input_ids"]), None, seen)
    if logits.shape[:2] != inputs["input_ids"].shape:
        raise InputError(
            f"mlx-vlm makes {logits.shape[1]} tokens of this prompt's {inputs['input_ids'].size}."
        )
    return np.array(logits)
