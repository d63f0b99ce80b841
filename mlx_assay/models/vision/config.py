"""Rewrite a vision-language model's config so that mlx-vlm reads it as transformers does."""

import dataclasses
from contextlib import suppress
from types import ModuleType
from typing import Any

import transformers
from mlx_vlm.utils import get_model_and_args

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.errors import InputError
from mlx_assay.models.config import portable_config
from mlx_assay.models.fixes import fixes_for
from mlx_assay.upstream.transformers.classes import parsed_config
from mlx_assay.upstream.transformers.source import default_mrope_section

_READ_BY_US = ("rope_parameters", "image_grid_pinpoints")


def translate_config(checkpoint: Checkpoint) -> Config:
    config = checkpoint.config
    definition, _ = get_model_and_args(config)
    if config["model_type"] in transformers.CONFIG_MAPPING:
        config = _with_defaults(config, definition)
    config = portable_config(dataclasses.replace(checkpoint, config=config))
    model_type, text = config["model_type"], config.get("text_config")
    if isinstance(text, dict):
        rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
        is_flat = rope and not any(isinstance(part, dict) for part in rope.values())
        if is_flat and "mrope_section" not in rope and (section := default_mrope_section(model_type)):
            rope["mrope_section"] = section
            (text.get("rope_parameters") or {})["mrope_section"] = section
        if "mrope_section" in rope:
            kind = rope.get("type") or rope.get("rope_type") or "default"
            text["rope_scaling"] = {key: rope[key] for key in rope if key != "rope_theta"} | {"type": kind}
        if "rope_local_base_freq" in text and "rope_theta" in text:
            text["rope_global_base_freq"] = text["rope_theta"]
    return fixes_for(model_type).spell_for_vlm(config)


def _with_defaults(config: Config, definition: ModuleType) -> Config:
    """Write in what transformers assumes for each key that mlx-vlm reads, since their defaults differ."""
    try:
        parsed = parsed_config(config)
    # Its validators raise classes of their own.
    except Exception as error:
        cause = " ".join(str(error).split())
        raise InputError(f"config.json does not describe a {config['model_type']} model: {cause}") from error
    full = _values(parsed)
    text = full.get("text_config") or {}
    filled = _filled(config, definition.ModelConfig, full, text)
    for key, section in full.items():
        reader = getattr(definition, key.title().replace("_", ""), None)
        if key.endswith("_config") and isinstance(section, dict) and dataclasses.is_dataclass(reader):
            # The two libraries disagree on which keys belong to the text model and which to the whole.
            filled[key] = _filled(config.get(key) or {}, reader, section, full if section is text else {})
    return filled


def _values(parsed: Any) -> Config:
    """A transformers config's settings, each under all of its names."""
    values = parsed.to_dict()
    # Not by `getattr`, which raises for a key that differs from layer to layer.
    for key in values:
        if isinstance(section := vars(parsed).get(key), transformers.PreTrainedConfig):
            values[key] = _values(section)
    values = {alias: values.get(key) for alias, key in parsed.attribute_map.items()} | values
    if not values.get("head_dim") and values.get("hidden_size") and values.get("num_attention_heads"):
        with suppress(TypeError):  # A tower with stages has a list of each.
            values["head_dim"] = values["hidden_size"] // values["num_attention_heads"]
    return _older_keys(values) | values


def _older_keys(values: Config) -> Config:
    """What the first releases' configs said outright, and transformers now keeps in a list or a dict."""
    older = {}
    if isinstance(rope := values.get("rope_parameters"), dict):
        older["rope_theta"] = rope.get("rope_theta")
    if "full_attention" in (kinds := values.get("layer_types") or ()):
        period = kinds.index("full_attention") + 1
        if all((kind == "full_attention") == ((at + 1) % period == 0) for at, kind in enumerate(kinds)):
            older |= dict.fromkeys(("full_attention_interval", "sliding_window_pattern"), period)
    if "sparse" in (kinds := values.get("mlp_layer_types") or ()):
        older["first_k_dense_replace"] = kinds.index("sparse")
    return older


def _filled(given: Config, reader: Any, *sources: Config) -> Config:
    filled = dict(given)
    for key in (*_fields(reader), *(key for key in _READ_BY_US if key in sources[0])):
        values = [source[key] for source in (given, *sources) if source.get(key) is not None]
        if values and not key.endswith("_config"):
            filled[key] = values[0]
    return filled


def _fields(reader: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(reader)]
