"""Mend a config that transformers rejects, where the tensors or the value itself settle it.

Every stock runtime opens the tokenizer through transformers' config class, so such a folder would not load.
The rules are read from that class's source.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.config import check_sizes
from mlx_assay.checkpoint.tied import base_prefix, embedding_name, head_name
from mlx_assay.errors import InputError
from mlx_assay.upstream.source_text import transformers_defaults
from mlx_assay.upstream.transformers.source import config_code, field_types, is_defined

_DTYPE = re.compile(r"b?float\d*(_\w+)?|half|double|u?int\d+")
# Nothing that is computed in inference depends on these.
_INERT = re.compile(r"use_cache|initializer_\w+|\w*(dropout|pdrop)|pretraining_tp|\w+_loss_coef|output_\w+")
_LAYER_LISTS = ("layer_types", "mlp_layer_types")
_ROPE_KEYS = {
    **dict.fromkeys(("linear", "dynamic", "yarn"), ("factor",)),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}
_DROPPED = object()


class Mend(NamedTuple):
    key: str
    value: Any
    why: str


def with_config_mended(checkpoint: Checkpoint) -> Checkpoint:
    config, notes = dict(checkpoint.config), []
    text = "text_config" if isinstance(config.get("text_config"), dict) else ""
    for place in ("", *(key for key in config if key.endswith("_config"))):
        section = config[place] if place else config
        if not (isinstance(section, dict) and is_defined(section.get("model_type"))):
            continue
        section = dict(section)
        steps = (_types, _vocabulary, _layers, _heads, _settings) if place == text else (_types,)
        for key, value, why in (mend for step in steps for mend in list(step(section, checkpoint))):
            new = "is left out" if value is _DROPPED else f"becomes {_shown(value)}"
            old = _shown(section[key]) if key in section else "missing"
            notes.append(f"In config.json, {key} is {old}, {why}. It {new}.")
            section[key] = value
            if value is _DROPPED:
                del section[key]
        config = config | {place: section} if place else section
    if not notes:
        return checkpoint
    check_sizes(config)
    for_transformers = config | (checkpoint.declared or {})
    return replace(
        checkpoint, config=config, mended_config=for_transformers, notes=(*checkpoint.notes, *notes)
    )


def _shown(value: Any) -> str:
    return (
        f"a list of {len(value)}"
        if isinstance(value, list)
        else "null"
        if value is None
        else repr(value)[:40]
    )


def _refusal(key: str, problem: str) -> InputError:
    return InputError(f"In config.json, {key} {problem}, which transformers rejects. Mend that key.")


def _types(section: Config, _: Checkpoint) -> Iterator[Mend]:
    rejected = "which transformers rejects"
    for key in ("dtype", "torch_dtype"):
        if isinstance(section.get(key), str) and not _DTYPE.fullmatch(section[key]):
            yield Mend(key, _DROPPED, rejected)
    for key, types in field_types(section["model_type"]).items():
        value = section.get(key)
        kind = "None" if value is None else type(value).__name__
        # A dict may be transformers' spelling of infinity, and JSON has no tuples.
        if key not in section or kind in types or kind == "dict" or (kind == "list" and "tuple" in types):
            continue
        if (same := _same_value(value, types)) is not None:
            yield Mend(key, same, rejected)
        elif value is False and "None" in types:
            yield Mend(key, None, rejected)
        elif _INERT.fullmatch(key) or (key.endswith("_token_id") and value is None):
            yield Mend(key, _DROPPED, rejected)
        else:
            raise _refusal(key, f"is {_shown(value)} where {' or '.join(sorted(types))} belongs")


def _same_value(value: Any, types: frozenset[str]) -> Any:
    """The value in one of these types, if it can mean nothing else."""
    if "bool" in types and str(value).lower() in ("0", "1", "false", "true"):
        return str(value).lower() in ("1", "true")
    if "int" in types and isinstance(value, float) and value.is_integer():
        return int(value)
    if "int" in types and isinstance(value, str) and re.fullmatch("[0-9]{1,12}", value):
        return int(value)
    if "int" in types and isinstance(value, list) and len(value) == 1 and type(value[0]) is int:
        return value[0]
    # YAML reads 1e-5 as text.
    if "float" in types and type(value) in (int, str):
        with suppress(ValueError, OverflowError):
            return float(value) if math.isfinite(float(value)) else None
    return None


def _vocabulary(section: Config, checkpoint: Checkpoint) -> Iterator[Mend]:
    """Resizing the embedding leaves `vocab_size` behind, and adding a padding token may do the reverse."""
    size, embedding = section.get("vocab_size"), embedding_name(checkpoint.tensors)
    if type(size) is not int or embedding is None:
        return
    names = (embedding, head_name(checkpoint.tensors) or embedding)
    rows, head_rows = ((*checkpoint.tensors[name].shape, 0)[0] for name in names)
    # A few families keep further rows in their embedding, and then their head has fewer.
    if rows == head_rows != size and size < 2 * rows < 8 * size and not checkpoint.is_mlx:
        yield Mend("vocab_size", rows, f"and the embedding has {rows} rows")
    if type(pad := section.get("pad_token_id")) is int and not -rows <= pad < rows:
        yield Mend("pad_token_id", None, f"past the embedding's {rows} rows")


def _layers(section: Config, checkpoint: Checkpoint) -> Iterator[Mend]:
    """Pruning or stacking layers leaves either their number or the list of their kinds behind."""
    count, code = section.get("num_hidden_layers"), config_code(section["model_type"])
    # Some classes cut these lists to length themselves.
    lists = {
        key: section[key]
        for key in _LAYER_LISTS
        if isinstance(section.get(key), list) and f"{key}[:" not in code
    }
    if (
        type(count) is not int
        or "layer_types" not in lists
        or all(len(kinds) == count for kinds in lists.values())
    ):
        return
    attends = _attending_layers(checkpoint)
    drafts = section.get("num_nextn_predict_layers")
    held = count if type(drafts) is int and len(attends) == count + drafts else len(attends)
    if all(len(kinds) == held for kinds in lists.values()):
        yield Mend("num_hidden_layers", held, f"and the tensors hold {held} layers")
        return
    for key, kinds in lists.items():
        if len(kinds) == count:
            continue
        if held != count or (settled := _kinds_of_layers(kinds, attends[:count])) is None:
            raise _refusal(key, f"lists {len(kinds)} layers and num_hidden_layers is {count}")
        yield Mend(key, settled, f"and the tensors hold {count} layers")


def _attending_layers(checkpoint: Checkpoint) -> list[bool]:
    """For each layer among the tensors, whether it has softmax attention."""
    pattern = re.compile(
        re.escape(base_prefix(checkpoint.tensors) or "") + r"layers\.(\d{1,6})\.(self_attn\.)?"
    )
    found = [(int(match[1]), bool(match[2])) for match in map(pattern.match, checkpoint.tensors) if match]
    attending = {layer for layer, attends in found if attends}
    return [layer in attending for layer in sorted({layer for layer, _ in found})]


def _kinds_of_layers(kinds: list[Any], attends: list[bool]) -> list[Any] | None:
    """None where only the trainer knows which layers were kept, as with windows in some of them."""
    distinct = sorted(set(map(str, kinds)))
    if len(distinct) == 1:
        return distinct * len(attends)
    others = [kind for kind in distinct if kind != "full_attention"]
    if len(distinct) == 2 and others in (["linear_attention"], ["conv"]):
        return ["full_attention" if has_attention else others[0] for has_attention in attends]
    return None


def _heads(section: Config, checkpoint: Checkpoint) -> Iterator[Mend]:
    """A config that was written by hand may leave out a key whose default the projections contradict."""
    heads, hidden = section.get("num_attention_heads"), section.get("hidden_size")
    first = f"{base_prefix(checkpoint.tensors)}layers.0.self_attn"
    inner, keys = (checkpoint.tensors.get(f"{first}.{name}_proj.weight") for name in "ok")
    known = transformers_defaults(section["model_type"])
    if not (inner and keys and type(heads) is type(hidden) is int and heads and hidden) or checkpoint.is_mlx:
        return
    if len(inner.shape) != 2 or len(keys.shape) != 2 or not inner.size or inner.shape[1] % heads:
        return
    size = inner.shape[1] // heads
    usual = {"head_dim": hidden // heads, "num_key_value_heads": heads}
    for key, shown in {"head_dim": size, "num_key_value_heads": keys.shape[0] // size}.items():
        # With a head size for each kind of layer, the first layer does not speak for the others.
        is_plain = not keys.shape[0] % size and not any(
            re.search(".head_dim$|_key_value_h", k) for k in known.keys() - usual.keys()
        )
        if key in known and key not in section and is_plain and shown != (known[key] or usual[key]):
            yield Mend(key, shown, "and its default does not fit the tensors")


def _settings(section: Config, _: Checkpoint) -> Iterator[Mend]:
    """What nothing can settle."""
    hidden, heads = section.get("hidden_size"), section.get("num_attention_heads")
    must_divide = "if self.hidden_size % self.num_attention_heads != 0:" in config_code(section["model_type"])
    if must_divide and type(hidden) is int and type(heads) is int and heads and hidden % heads:
        raise _refusal("hidden_size", f"is {hidden}, no multiple of num_attention_heads ({heads})")
    key = "rope_scaling" if section.get("rope_scaling") else "rope_parameters"
    if isinstance(rope := section.get(key), dict):
        kind = str(rope.get("rope_type") or rope.get("type"))
        if lacking := [needed for needed in _ROPE_KEYS.get(kind, ()) if needed not in rope]:
            raise _refusal(key, f"is of the type {kind} and lacks {lacking[0]}")
    yield from ()
