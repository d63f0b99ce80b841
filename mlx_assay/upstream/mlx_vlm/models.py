"""Build and call an mlx-vlm model as its own `load_model` and `generate` do.

`load_model` needs a finished folder, and `generate` returns no logits for the prompt. A conversion has no
folder yet and a check needs those logits, so this repeats their steps with mlx-vlm's internal functions.
"""

import copy
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_vlm import utils

from mlx_assay.errors import InputError
from mlx_assay.upstream.mlx_vlm.scratch import scratch_cache

_PARTS = {"vision": "VisionModel", "text": "LanguageModel", "audio": "AudioModel"}


def open_definition(config: dict[str, Any]) -> tuple[ModuleType, Any, list[nn.Module]]:
    """The definition's module, its parsed config, and the parts that have a `sanitize` of their own."""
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
    return definition, settings, parts


def sanitized(weights: dict[str, mx.array], *owners: Any) -> dict[str, mx.array]:
    for owner in owners:
        weights = utils.sanitize_weights(owner, weights)
    return weights


def keep_full_layers_causal(decoder: nn.Module) -> None:
    """Replace `_make_masks` of Gemma 4's decoder, which lets images see ahead in the full layers too."""
    stock = type(decoder)._make_masks

    def make_masks(hidden: mx.array, cache: list[Any], token_types: mx.array | None = None) -> list[Any]:
        masks = zip(
            decoder.layers,
            stock(decoder, hidden, cache),
            stock(decoder, hidden, cache, token_types),
            strict=True,
        )
        return [causal if layer.layer_type == "full_attention" else ahead for layer, causal, ahead in masks]

    vars(decoder)["_make_masks"] = make_masks


def rewind_sharing_queries(decoder: nn.Module) -> None:
    """Shadow `rope` in Gemma 3n's sharing layers. They read a cache's offset once it holds the tokens."""

    def rewound(rope: Callable[..., mx.array], queries: mx.array, offset: Any) -> mx.array:
        return rope(queries, offset=offset - queries.shape[2])

    for layer in decoder.layers[decoder.first_kv_shared_layer_idx :]:
        vars(layer.self_attn)["rope"] = partial(rewound, layer.self_attn.rope)


def _in_mlx(value: Any) -> Any:
    """Pictures of several sizes stay in lists, as `prepare_inputs` leaves them."""
    if isinstance(value, list):
        return [_in_mlx(item) for item in value]
    return value if isinstance(value, str) else mx.array(value)


def prompt_logits(
    model: nn.Module,
    language: Callable[..., Any],
    ids: mx.array,
    cache: list[Any] | None,
    seen: dict[str, Any],
) -> mx.array:
    """`[batch, tokens, vocabulary]`. Like `generate`, this skips the model's own `__call__`, which varies."""
    seen = {name: _in_mlx(value) for name, value in seen.items() if value is not None}
    # Without a cache, some models compute another function: they share no keys, or see later tokens.
    cache = scratch_cache(model.language_model) if cache is None else cache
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
    offsets = [layer.offset for layer in cache if hasattr(layer, "offset")]
    if offsets and "position_ids" in seen:
        seen["position_ids"] = seen["position_ids"] + mx.array(offsets[0]).reshape(-1, 1)
    output = language(ids, cache=cache, **seen)
    if cache:
        states = output.cross_attention_states
        cache[0].carried = {} if states is None else {"cross_attention_states": states}
    return output.logits
