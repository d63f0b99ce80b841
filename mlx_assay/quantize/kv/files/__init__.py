"""Read and write prompt-cache files, and check that a file belongs to a model.

A file that we write records its origin: a fingerprint of the weights and a checksum of its own tensors.
So a cache from another model, or a damaged one, is refused. `layouts.py` has the formats on disk, and
`canonical.py` puts caches in the form that those formats hold.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import pydantic
from safetensors import SafetensorError, safe_open

from mlx_assay.checkpoint import Checkpoint, open_checkpoint
from mlx_assay.checkpoint.arrays import to_numpy
from mlx_assay.checkpoint.config import text_section
from mlx_assay.checkpoint.text import check_format
from mlx_assay.disk import is_within, written_whole
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.quantize.kv.attention import route_attention
from mlx_assay.quantize.kv.files.canonical import (
    BATCH_KINDS,
    OWN_LAYOUT,
    arrays_of,
    cast,
    in_floats,
    position,
    require,
    tidy,
)
from mlx_assay.quantize.kv.files.layouts import (
    SWIFT_STATE,
    SWIFT_STATE_CLASS,
    USER_PREFIX_0_31,
    USER_PREFIX_0_32,
    Flat,
    build_0_31,
    build_0_32,
    is_0_32,
    is_swift,
    read_0_31,
    read_0_32,
    restore_offsets,
    write_0_31,
    write_0_32,
    write_swift,
)
from mlx_assay.quantize.kv.layers import kind, leaves, make_cache

_ORIGIN_KEY = "mlx_assay"
FORMAT = 1
_SAMPLE = 1024

LAYOUTS = ("mlx-lm", "mlx-lm-0.31", "swift", OWN_LAYOUT)


class CacheOrigin(pydantic.BaseModel):
    format: int = FORMAT
    weights: str
    """The model's fingerprint."""
    ids: list[pydantic.NonNegativeInt] | None = None
    raw: bool = False
    """Whether the prompt had no chat template."""
    tokens: int | None = None
    sha256: str = ""
    """Of the tensors at that many tokens. Another tool may add tokens and keep this entry."""


def fingerprint(checkpoint: Checkpoint) -> str:
    """From RoPE and a sample of every tensor: a copy matches, and a fine-tune does not."""
    config = text_section(checkpoint.config)
    rope = {key: value for key, value in config.items() if key.startswith("rope_")}
    digest = hashlib.sha256(json.dumps(rope, sort_keys=True).encode())
    for name, tensor in sorted(checkpoint.tensors.items()):
        digest.update(f"{name}{tensor.shape}".encode())
        middle = tensor.size // 2
        digest.update(tensor.read_flat(middle, min(middle + _SAMPLE, tensor.size)).tobytes())
    return digest.hexdigest()


def checksum(caches: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for cache in leaves(caches):
        for array in arrays_of(cache):
            digest.update(f"{array.shape}{array.dtype}".encode())
            digest.update(to_numpy(array).tobytes() if array.size else b"")
    return digest.hexdigest()


@dataclass
class PromptFile:
    caches: list[Any]
    """Tidy, and one for each layer."""
    layout: str
    metadata: dict[str, str] = field(default_factory=dict)
    """The user's own entries."""
    origin: CacheOrigin | None = None
    swift_state: dict[str, mx.array] = field(default_factory=dict)


def read_file(path: Path) -> PromptFile:
    metadata = _metadata(path)
    if "2.0" not in metadata:
        raise InputError(f"{path} is not a prompt cache. Make one with `mlx-assay kv save`.")
    is_older = not is_0_32(metadata)
    read, build = (read_0_31, build_0_31) if is_older else (read_0_32, build_0_32)
    prefix = USER_PREFIX_0_31 if is_older else USER_PREFIX_0_32
    with _faults_named(path):
        tensors = mx.load(str(path), format="safetensors")
        state = {name: tensors.pop(name) for name in list(tensors) if name.startswith(SWIFT_STATE)}
        layers = read(Flat(tensors, metadata))
    caches = []
    for index, layer in enumerate(layers):
        with _faults_named(path, index):
            caches.append(build(*layer))
    if is_older:
        restore_offsets(caches)
    for index, cache in enumerate(caches):
        with _faults_named(path, index):
            caches[index] = tidy(cache)
        # The arrays are first computed here, and a device's error is no fault of the file.
        if not is_finite(caches[index]):
            raise InputError(
                f"{path} is damaged at layer {index}: it holds NaN or infinity. Save the prompt again."
            )
    if is_older:
        layout = "swift" if is_swift(layers) else "mlx-lm-0.31"
    else:
        layout = OWN_LAYOUT if "PackedCache" in map(kind, caches) else "mlx-lm"
    own = {key[len(prefix) :]: value for key, value in metadata.items() if key.startswith(prefix)}
    return PromptFile(caches, layout, own, _checked_origin(path, own.pop(_ORIGIN_KEY, None), caches), state)


def write_file(path: Path, file: PromptFile) -> None:
    """The caches must fit the layout. The file is whole or absent."""
    if file.swift_state and file.layout != "swift":
        raise InputError(
            "This cache needs a Swift model's own state, such as the positions of images, which only "
            "the swift layout holds. Save the prompt again with `mlx-assay kv save`."
        )
    if file.layout == "swift":
        flat = write_swift(file.caches, SWIFT_STATE_CLASS if file.swift_state else "")
    else:
        flat = (write_0_31 if file.layout == "mlx-lm-0.31" else write_0_32)(file.caches)
    own = dict(file.metadata)
    if file.origin:
        sealed = {"tokens": position(file.caches), "sha256": checksum(file.caches)}
        own[_ORIGIN_KEY] = file.origin.model_copy(update=sealed).model_dump_json()
    prefix = USER_PREFIX_0_32 if is_0_32(flat.metadata) else USER_PREFIX_0_31
    metadata = flat.metadata | {prefix + key: value for key, value in own.items()}
    check_writable(path)
    try:
        with written_whole(path) as partial, partial.open("wb") as stream:
            mx.save_safetensors(stream, flat.tensors | file.swift_state, metadata)
    except RuntimeError as error:
        raise InputError(f"Cannot write {path}: {error}. Check the folder and its free space.") from error


def check_writable(path: Path) -> None:
    """Only a prompt cache is replaced: a slip of `-o` must not cost a model's weights."""
    try:
        replaceable = not path.exists() or "2.0" in _metadata(path)
    except InputError:
        replaceable = False
    if not replaceable:
        raise InputError(f"{path} exists, and is not a prompt cache. Choose another file with -o.")


def is_finite(cache: Any) -> bool:
    return all(mx.isfinite(array).all() for leaf in leaves([cache]) for array in arrays_of(leaf))


def _metadata(path: Path) -> dict[str, str]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a prompt cache, such as `mlx-assay kv save` writes.")
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or is not a prompt cache ({error}). Save it again.") from error


@contextmanager
def _faults_named(path: Path, layer: int | None = None) -> Iterator[None]:
    """Our checks and the parsers raise ValueError. Any other error may as well be a bug, and says so."""
    place = "" if layer is None else f" at layer {layer}"
    try:
        yield
    except (ValueError, InputError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"{path} is damaged{place}: {cause}. Save the prompt again.") from error
    except (TypeError, LookupError, AttributeError, RuntimeError, OverflowError) as error:
        raise InputError(
            f"Cannot read {path}{place} ({type(error).__name__}). Save the prompt again. If that does not "
            "help, this is a bug in mlx-assay: report the traceback that `mlx-assay --debug` gives."
        ) from error


def _checked_origin(path: Path, text: str | None, caches: list[Any]) -> CacheOrigin | None:
    if text is None:
        return None
    with _faults_named(path):
        version = json.loads(text).get("format")
    check_format(version, FORMAT, path)
    with _faults_named(path):
        found = CacheOrigin.model_validate_json(text)
        if found.tokens != position(caches):
            return found.model_copy(update={"ids": None})
        require(found.sha256 == checksum(caches), "its tensors have changed since it was written")
    return found


def model_name(given: str | Path) -> str:
    """For the entry `model`, which mlx-lm opens and holds against its --model. It is never absolute."""
    path = Path(os.path.expanduser(given))  # noqa: PTH111  (unlike pathlib, it takes any text)
    if not path.is_absolute():
        return str(given)
    path, here = path.resolve(), Path.cwd()
    # From above the home folder, the way down would spell the user's name.
    if is_within(path, here) and not is_within(Path.home().resolve().parent, here):
        return str(Path(*path.parts[len(here.parts) :]))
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
