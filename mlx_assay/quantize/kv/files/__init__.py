"""Prompt-cache files, in the layouts of mlx-lm 0.32, mlx-lm 0.31 and Swift, and in our own."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
from safetensors import SafetensorError, safe_open

from mlx_assay.checkpoint.text import check_format
from mlx_assay.disk import written_whole
from mlx_assay.errors import InputError
from mlx_assay.quantize.kv.files import current, older, origin
from mlx_assay.quantize.kv.files.fit import OWN_LAYOUT
from mlx_assay.quantize.kv.files.origin import CacheOrigin
from mlx_assay.quantize.kv.files.tidy import arrays_of, leaves, position, require, tidy
from mlx_assay.quantize.kv.files.trees import Flat
from mlx_assay.quantize.kv.layers import kind

LAYOUTS = ("mlx-lm", "mlx-lm-0.31", "swift", OWN_LAYOUT)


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
    reader: Any = current if current.recognizes(metadata) else older
    with _faults_named(path):
        tensors = mx.load(str(path), format="safetensors")
        state = {name: tensors.pop(name) for name in list(tensors) if name.startswith(older.SWIFT_STATE)}
        layers = reader.read(Flat(tensors, metadata))
    caches = []
    for index, layer in enumerate(layers):
        with _faults_named(path, index):
            caches.append(reader.build(*layer))
    if reader is older:
        older.restore_offsets(caches)
    for index, cache in enumerate(caches):
        with _faults_named(path, index):
            caches[index] = tidy(cache)
            require(is_finite(caches[index]), "it holds NaN or infinity")
    if reader is older:
        layout = "swift" if older.is_swift(layers) else "mlx-lm-0.31"
    else:
        layout = OWN_LAYOUT if "PackedCache" in map(kind, caches) else "mlx-lm"
    own = {key[len(reader.USER) :]: value for key, value in metadata.items() if key.startswith(reader.USER)}
    return PromptFile(caches, layout, own, _checked_origin(path, own.pop(origin.KEY, None), caches), state)


def write_file(path: Path, file: PromptFile) -> None:
    """The caches must fit the layout. The file is whole or absent."""
    if file.swift_state and file.layout != "swift":
        raise InputError(
            "This cache needs a Swift model's own state, such as the positions of images, which only "
            "the swift layout holds. Save the prompt again with `mlx-assay kv save`."
        )
    if file.layout == "swift":
        flat = older.write_swift(file.caches, older.SWIFT_STATE_CLASS if file.swift_state else "")
    else:
        flat = (older.write_python if file.layout == "mlx-lm-0.31" else current.write)(file.caches)
    own = dict(file.metadata)
    if file.origin:
        sealed = {"tokens": position(file.caches), "sha256": origin.checksum(file.caches)}
        own[origin.KEY] = file.origin.model_copy(update=sealed).model_dump_json()
    prefix = current.USER if current.recognizes(flat.metadata) else older.USER
    metadata = flat.metadata | {prefix + key: value for key, value in own.items()}
    check_writable(path)
    try:
        with written_whole(path) as partial, partial.open("wb") as stream:
            mx.save_safetensors(stream, flat.tensors | file.swift_state, metadata)
    except RuntimeError as error:
        raise InputError(f"Cannot write {path}: {error}. Check the folder and its free space.") from None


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
        raise InputError(f"{path} is damaged, or is not a prompt cache ({error}). Save it again.") from None


@contextmanager
def _faults_named(path: Path, layer: int | None = None) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RuntimeError,
        OverflowError,
        InputError,
    ) as error:
        place = "" if layer is None else f" at layer {layer}"
        cause = str(error) if isinstance(error, ValueError | InputError) else "an entry is missing or wrong"
        cause = cause.partition("\n")[0].rstrip(".")
        raise InputError(f"{path} is damaged{place}: {cause}. Save the prompt again.") from None


def _checked_origin(path: Path, text: str | None, caches: list[Any]) -> CacheOrigin | None:
    if text is None:
        return None
    with _faults_named(path):
        version = json.loads(text).get("format")
    check_format(version, origin.FORMAT, path)
    with _faults_named(path):
        found = CacheOrigin.model_validate_json(text)
        if found.tokens != position(caches):
            return found.model_copy(update={"ids": None})
        require(found.sha256 == origin.checksum(caches), "its tensors have changed since it was written")
    return found
