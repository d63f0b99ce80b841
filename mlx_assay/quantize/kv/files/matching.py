"""Whether a prompt cache belongs to a model."""

import os
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Checkpoint, open_checkpoint
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.quantize.kv.attention import route_attention
from mlx_assay.quantize.kv.files import PromptFile
from mlx_assay.quantize.kv.files.fit import cast, in_floats
from mlx_assay.quantize.kv.files.origin import fingerprint
from mlx_assay.quantize.kv.files.tidy import BATCH_KINDS, arrays_of, leaves, position
from mlx_assay.quantize.kv.layers import kind, make_cache


def model_name(given: str | Path) -> str:
    """For the entry `model`, which mlx-lm opens and holds against its --model. It is never absolute."""
    path = Path(os.path.expanduser(given))  # noqa: PTH111  (unlike pathlib, it takes any text)
    if not path.is_absolute():
        return str(given)
    path, here = path.resolve(), Path.cwd()
    # From above the home folder, the way down would spell the user's name.
    if path.is_relative_to(here) and here not in Path.home().resolve().parents:
        return str(path.relative_to(here))
    notice(f"Note: the file names its model {path.name}, so mlx_lm.generate must run in {path.parent}.")
    return path.name


def check_model(path: Path, file: PromptFile, checkpoint: Checkpoint) -> None:
    """By the weights where they can be compared, and otherwise by name."""
    ours, theirs = checkpoint.source.id, file.metadata.get("model")
    way_out = "Give that model, or save the prompt again with this one."
    if file.origin:
        same = file.origin.weights == fingerprint(checkpoint)
    elif theirs is None:
        notice(f"Warning: {path} does not name its model, so only its shapes are checked.")
        return
    elif os.path.isfile(f"{theirs}/config.json"):  # noqa: PTH113  (unlike pathlib, it takes any text)
        same = fingerprint(open_checkpoint(theirs)) == fingerprint(checkpoint)
    else:
        same = Path(theirs).name.lower() == Path(ours).name.lower()
        way_out = "If they are one model, say so with `mlx-assay kv convert --model`."
    if not same:
        other = theirs if theirs and Path(theirs).name != Path(ours).name else "other weights"
        raise InputError(f"{path} was made with {other}, and not with those now in {ours}. {way_out}")


def adopted(path: Path, file: PromptFile, model: nn.Module) -> list[Any]:
    """The file's caches, ready for a model whose own have the same form."""
    saved = list(leaves(file.caches))
    if file.swift_state:
        raise InputError(f"{path} needs a Swift model's own state. Save the prompt with `mlx-assay kv save`.")
    if any(kind(cache) in BATCH_KINDS or len(array) != 1 for cache in saved for array in arrays_of(cache)):
        raise InputError(f"{path} holds a batch. Save one prompt with `mlx-assay kv save`.")
    fresh = make_cache(model)
    model(mx.array([[0]]), cache=fresh)
    wrong = f"{path} is damaged, or from another model"
    if len(fresh) != len(file.caches):
        raise InputError(f"{wrong}: it has {len(file.caches)} layers, and this model caches {len(fresh)}.")
    for layer, (found, expected) in enumerate(zip(map(_form, file.caches), map(_form, fresh), strict=True)):
        if found != expected:
            raise InputError(f"{wrong}: layer {layer} has {found}, where this model has {expected}.")
    if {getattr(cache, "offset", 0) for cache in saved} - {0, position(saved)}:
        raise InputError(f"{path} is damaged: its layers differ in length. Save the prompt again.")
    route_attention(model)
    return list(map(_like, file.caches, fresh))


def _form(cache: Any) -> str:
    if kind(cache) == "CacheList":
        return " and ".join(map(_form, cache.caches))
    if kind(cache) == "ArraysCache":
        return (
            f"recurrent states of sizes {[None if slot is None else slot.shape[-1] for slot in cache.cache]}"
        )
    floats = in_floats(cache)
    if getattr(floats, "keys", None) is None:
        return "nothing"
    (_, heads, _, size), value_size = floats.keys.shape, floats.values.shape[3]
    chunks = " in chunks" if kind(floats) == "ChunkedKVCache" else ""
    return f"{heads} heads of size {size}{'' if size == value_size else f' and {value_size}'}{chunks}"


def _like(cache: Any, fresh: Any) -> Any:
    if kind(cache) == "QuantizedKVCache" and len(cache.keys or ()) == 2:
        cache = in_floats(cache)
    if isinstance(getattr(fresh, "keys", None), mx.array):
        cache = cast(cache, fresh.keys.dtype)
    return cache
