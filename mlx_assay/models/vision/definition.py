"""An mlx-vlm model, called and converted as our own are."""

import copy
from collections.abc import Callable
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
from mlx_assay.errors import InputError
from mlx_assay.models.cpu_layers import expand_to_float32
from mlx_assay.models.vision import llava_next
from mlx_assay.models.vision.names import with_model_names

_PARTS = {"vision": "VisionModel", "text": "LanguageModel", "audio": "AudioModel"}


def build_model(config: Config) -> nn.Module:
    """A subclass of the stock model, so that every parameter keeps its path."""
    definition, _ = utils.get_model_and_args(config)
    if not hasattr(definition.Model, "get_input_embeddings"):
        raise InputError(f"{config['model_type']!r} is not a vision-language model. Convert it with mlx-vlm.")
    values = copy.deepcopy(config)
    values.setdefault("text_config", values.pop("llm_config", {}))
    values = {"vision_config": {}, "audio_config": {}} | values
    sections = [*_PARTS, "perceiver", "projector"]
    settings = utils.update_module_configs(
        definition.ModelConfig.from_dict(values), definition, values, sections
    )
    # mlx-vlm sanitizes with the whole model, and then with a new copy of each part.
    parts = [
        getattr(definition, part)(getattr(settings, f"{section}_config"))
        for section, part in _PARTS.items()
        if hasattr(getattr(definition, part, None), "sanitize")
        and getattr(settings, f"{section}_config", None) is not None
    ]
    tied = any(section.get("tie_word_embeddings") for section in (values, values["text_config"]))

    class Model(definition.Model):  # type: ignore[name-defined]
        def __call__(self, inputs: mx.array, cache: list[Any] | None = None, **seen: Any) -> mx.array:
            """Ids `[batch, tokens]`, with `pixel_values` and the processor's other arrays, to logits."""
            language = super().__call__ if self.language_model is self else self.language_model
            return _logits(self, language, inputs, cache, seen)

        def get_input_embeddings(self, ids: mx.array, pixels: mx.array | None = None, **seen: Any) -> Any:
            if config["model_type"] == "llava_next" and pixels is not None:
                grids, sizes = config["image_grid_pinpoints"], seen["image_sizes"]
                return InputEmbeddingsFeatures(llava_next.embed(self, grids, ids, pixels, sizes))
            return super().get_input_embeddings(ids, pixels, **seen)

        def make_cache(self) -> list[Any]:
            language = definition.Model(settings) if self.language_model is self else self.language_model
            return make_prompt_cache(language)

        def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
            for owner in (super(), *parts):
                weights = utils.sanitize_weights(owner, weights)
            return with_model_names(weights, names, tied=tied)

    model = Model(settings)
    names = [name for name, _ in tree_flatten(model.parameters())]
    return model


def _logits(
    model: nn.Module,
    language: Callable[..., Any],
    ids: mx.array,
    cache: list[Any] | None,
    seen: dict[str, Any],
) -> mx.array:
    """The calls that mlx-vlm's `generate` makes. It passes by a model's own `__call__`, and those vary."""
    seen = {name: mx.array(value) for name, value in seen.items() if value is not None}
    carried = getattr(cache[0], "carried", None) if cache else None
    if carried is not None and not seen:
        return language(ids, cache=cache, **carried).logits
    pixels = seen.pop("pixel_values", None)
    features = model.get_input_embeddings(ids, pixels, mask=mx.ones(ids.shape, mx.int32), **seen).to_dict()
    seen |= {name: value for name, value in features.items() if value is not None}
    if "decoder_inputs_embeds" in seen:
        raise InputError(
            "This is an encoder-decoder model. Convert it with --no-verify, and run it in mlx-vlm."
        )
    # These count from 0, whereas a saved prompt's cache starts later and a padded row's earlier.
    offsets = [layer.offset for layer in cache or () if hasattr(layer, "offset")]
    if offsets and "position_ids" in seen:
        seen["position_ids"] = seen["position_ids"] + mx.array(offsets[0]).reshape(-1, 1)
    output = language(ids, cache=cache, **seen)
    if cache:
        states = output.cross_attention_states
        cache[0].carried = {} if states is None else {"cross_attention_states": states}
    return output.logits


def unmodified_logits(folder: Path, inputs: dict[str, np.ndarray]) -> np.ndarray:
    try:
        model = expand_to_float32(utils.load_model(folder, lazy=True))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"mlx-vlm cannot open {folder}: {cause}") from None
    seen = {name: value for name, value in inputs.items() if name != "input_ids"}
    logits = _logits(model, model.language_model, mx.array(inputs["input_ids"]), None, seen)
    if logits.shape[:2] != inputs["input_ids"].shape:
        raise InputError(
            f"mlx-vlm makes {logits.shape[1]} tokens of this prompt's {inputs['input_ids'].size}."
        )
    return np.array(logits)
