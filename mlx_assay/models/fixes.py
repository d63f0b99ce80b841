"""What one stock family needs beyond the general rules, and the helpers that several families share.

A stock family is one that mlx-lm or mlx-vlm defines. Most need nothing. One that does has the file
`stock/<model_type>.py`, which exports `FIXES`, and is imported only when a config names that type.
"""

import importlib
import math
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Literal

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.config import context_length
from mlx_assay.errors import InputError
from mlx_assay.inputs import Inputs
from mlx_assay.models import stock
from mlx_assay.models.family import SMALL_ERROR, Deviation
from mlx_assay.models.mapping import MappedTensor
from mlx_assay.transforms import Transform

Weights = dict[str, mx.array]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Fixes:
    refusal: Callable[[Config], str | None] = lambda config: None
    """The error message, if mlx-lm's definition of this name cannot run this config."""
    spell: Callable[[Config], Config] = lambda config: {}
    """The keys to write for mlx-lm. It is given the source's config with transformers' defaults."""
    spell_for_vlm: Callable[[Config], Config] = lambda config: config
    """The whole config for mlx-vlm. It is given the result of the general rules."""
    spell_for_drafts: Callable[[Config], Config] = lambda config: {}
    """As `spell`, for a text model with a draft head, which mlx-vlm must open too. None removes a key."""

    relayout: Callable[[Weights, Shapes, Config], Weights] = lambda weights, shapes, config: weights
    """A source's tensors in the form that the definition's `sanitize` expects. `shapes` are the model's."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Regular expressions and their replacements, tried on a tensor that the model has no place for."""
    repack: Callable[[str, MappedTensor, Checkpoint], MappedTensor] = lambda name, weight, source: weight
    """Gives a weight its source's quantized codes, where tracing `sanitize` cannot find them."""

    deviations: Callable[[Config], Iterable[Deviation]] = lambda config: ()
    """How either runtime departs from PyTorch, beyond what `text/stock.py` finds for any family."""
    draft_deviation: str | None = None
    """How mlx-vlm's draft head departs from PyTorch's. That costs speed, and changes no reply."""
    overrides: tuple[str, ...] = ()
    """The ids of general deviations that do not apply, because `deviations` decides them."""
    only_scaling: str | None = None
    """The one kind of RoPE scaling that mlx-lm's definition applies, if it ignores the others."""
    repair: Callable[[Config], Transform | None] = lambda config: None
    """The model as another `model_type`, if that can hold this config. It is given the defaults too."""
    mends: tuple[str, ...] = ()
    """The ids of the deviations that `repair` removes. Only a config with one of them is repaired."""

    embed_images: Callable[..., mx.array] | None = None
    """Replaces mlx-vlm's input embeddings where there are images: `(model, config, ids, pixels, **rest)`."""
    mend_model: Callable[..., None] = lambda model: None
    """Changes mlx-vlm's model in place, once it is built."""
    mend_features: Callable[..., None] = lambda *_: None
    """Changes in place what mlx-vlm makes of a prompt: `(model, config, ids, features)`."""
    needs_image_file: bool = False
    """Whether mlx-vlm reads image settings only from preprocessor_config.json, which transformers 5 omits."""
    stock_inputs: Callable[[Config, Inputs], Inputs] | None = None
    """Regroups the arrays of transformers' processor into the form in which mlx-vlm's model takes them."""
    unverifiable: str | None = None
    """Why `verify` cannot hold this family to PyTorch, as a clause."""
    reference_needs: str | None = None
    """A package that transformers needs to build this model, and that we do not install."""
    without_images: str | None = None
    """For a vision model whose decoder has no class of its own, the text family that computes the same."""
    splits: bool = False
    """As `Family.splits`."""


def fixes_for(model_type: str) -> Fixes:
    # The type comes from a stranger's config, and must not be able to name any other module.
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,79}", model_type):
        return Fixes()
    module = f"{stock.__name__}.{model_type.replace('-', '_')}"
    return importlib.import_module(module).FIXES if find_spec(module) else Fixes()


def regrouped(config: Config, inputs: Inputs) -> Inputs:
    """The inputs that PyTorch's model takes, as mlx-vlm's takes them. No pixel and no id changes."""
    if inputs.get("pixel_values") is None or not (regroup := fixes_for(config["model_type"]).stock_inputs):
        return inputs
    return regroup(config, {name: np.asarray(value) for name, value in inputs.items()})


def require_verifiable(config: Config) -> None:
    model_type = str(config.get("model_type"))
    if cause := fixes_for(model_type).unverifiable:
        raise InputError(
            f"{model_type} cannot be verified: {cause}. Convert it with --no-verify, and run it in mlx-vlm."
        )


def types_with_fixes() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(stock.__path__)]


def unless_given(config: Config, **values: object) -> Config:
    """Those of the values whose keys the config lacks, or sets to null."""
    return {key: value for key, value in values.items() if config.get(key) is None}


def with_keys(config: Config, section: str, **values: object) -> Config:
    """The config with these values in one of its sections, wherever that has none."""
    given = config.get(section) or {}
    return config | {section: given | unless_given(given, **values)}


def entries_equal(config: Config, key: str, kind: str) -> list[bool]:
    """For a key that lists a kind for each layer, whether each layer is of this kind."""
    return [entry == kind for entry in config.get(key) or ()]


def dense_layers(config: Config) -> Config:
    """For definitions that count the leading dense layers, where transformers lists each layer's kind."""
    dense = entries_equal(config, "mlp_layer_types", "dense")
    return {"first_k_dense_replace": sum(dense)} if dense else {}


def window_period(config: Config) -> Config:
    """For definitions that put a full layer at the end of each period, and ignore layer_types."""
    full = entries_equal(config, "layer_types", "full_attention")
    if not full:
        return {}
    period = full.index(True) + 1 if any(full) else len(full) + 1
    if full != [(index + 1) % period == 0 for index in range(len(full))] or not any(full):
        raise InputError(f"mlx-lm's {config['model_type']} needs a full-attention layer at even intervals.")
    return {"sliding_window_pattern": period}


def nested_rope(config: Config) -> Config:
    """For definitions that read only transformers 5's keys."""
    flat = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    return unless_given(
        config, rope_parameters=(config.get("rope_scaling") or {"rope_type": "default"}) | flat
    )


def tower_named_as_model(config: Config) -> Config:
    """mlx-vlm knows several families' towers by the name that transformers 4 gave them."""
    model_type, tower = config["model_type"], config.get("vision_config") or {}
    is_renamed = tower.get("model_type") == f"{model_type}_vision"
    return config | {"vision_config": tower | {"model_type": model_type}} if is_renamed else config


def fixed_gelu(config: Config, form: Literal["exact", "tanh"]) -> Iterator[Deviation]:
    """For a definition that runs one form of GELU, whatever the config says."""
    wants_exact = "gelu" in (config.get("hidden_act"), config.get("activation_function"))
    if wants_exact != (form == "exact"):
        words = f"runs GELU's {form} form in place of the other"
        yield Deviation("gelu-form", "mlx-lm", words, tolerance=SMALL_ERROR)


def rounded_embedding_scale(config: Config) -> Iterator[Deviation]:
    """For a definition that rounds sqrt(hidden_size), which is harmless only if that is a whole number."""
    hidden = config.get("hidden_size")
    if type(hidden) is int and math.isqrt(hidden) ** 2 != hidden:
        words = "rounds the embedding's scale differently from PyTorch in float32"
        yield Deviation("embedding-scale", "mlx-lm", words, tolerance=SMALL_ERROR)


def sliding_window(config: Config) -> Iterator[Deviation]:
    """For a definition that ignores the window. That matters if a layer has one, shorter than the context."""
    window, kinds = config.get("sliding_window"), config.get("layer_types")
    slides = (
        "sliding_attention" in kinds if isinstance(kinds, list) else config.get("use_sliding_window", True)
    )
    if slides and type(window) is int and 0 < window < context_length(config):
        yield Deviation("sliding-window", "mlx-lm", "ignores this model's sliding window", from_tokens=window)


def upper_window(config: Config) -> Iterator[Deviation]:
    """As `sliding_window`, for a family whose layers slide from `max_window_layers` on."""
    return sliding_window(config | {"layer_types": _upper_layer_types(config)})


def mixed_window(config: Config) -> Config | None:
    """The keys that give such a family's window to another definition. Each of those needs a full layer."""
    kinds = _upper_layer_types(config)
    is_mixed = set(kinds) == {"full_attention", "sliding_attention"}
    return {"layer_types": kinds, "sliding_window": config["sliding_window"]} if is_mixed else None


def _upper_layer_types(config: Config) -> list[str]:
    layers = config["num_hidden_layers"]
    slides = config.get("use_sliding_window", True) and config.get("sliding_window")
    first = config["max_window_layers"] if slides else layers
    derived = ["sliding_attention" if number >= first else "full_attention" for number in range(layers)]
    return config.get("layer_types") or derived


def scaling_kind(config: Config) -> str:
    scaling = config.get("rope_scaling") or {}
    return scaling.get("rope_type") or scaling.get("type") or "default"
