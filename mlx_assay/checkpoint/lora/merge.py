"""A checkpoint whose tensors have an adapter folded in as they are read."""

import math
import re
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlx_assay.checkpoint.companions import is_vocabulary
from mlx_assay.checkpoint.config import with_setting
from mlx_assay.checkpoint.lora.files import Adapter, TokenRows, Update, is_token_embedding, open_adapter
from mlx_assay.checkpoint.lora.places import HEAD, Place, Places, common_name
from mlx_assay.checkpoint.reader import Checkpoint
from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.checkpoint.text import json_sha256
from mlx_assay.errors import InputError
from mlx_assay.upstream.transformers.source import is_conv1d

_TOKENIZER_FILE = re.compile(
    r"tokenizer.*|(special_tokens_map|added_tokens|vocab|tekken)\.json|(merges|vocab)\.txt|[^/]*\.(model|tiktoken)"
    r"|.*chat_template.*"
)
# Rows are merged in float64, so that the result does not depend on how a reader cuts a tensor.
_BLOCK_ELEMENTS = 1 << 19


def with_adapter(
    checkpoint: Checkpoint, adapter: str | Path | Adapter, dtype: np.dtype | None = None
) -> Checkpoint:
    """The model that PEFT, or mlx-lm for its own adapters, would run. `checkpoint` must hold floats.

    Changed tensors are rounded once, to `dtype` or else to their own.
    """
    adapter = adapter if isinstance(adapter, Adapter) else open_adapter(adapter)
    tensors, config = dict(checkpoint.tensors), checkpoint.config
    # mlx-lm's update of a tied embedding reaches the head too, and PEFT's does not.
    tied = _tied_embedding(checkpoint) if adapter.layout == "peft" else None
    if tied:
        tensors[HEAD] = tensors[tied]
    _replace_tensors(tensors, adapter.base_copies, dtype)
    if tied and adapter.base_copies:
        tensors[tied] = tensors[HEAD] = tensors[HEAD if tensors[tied] is checkpoint.tensors[tied] else tied]
    _replace_tensors(tensors, adapter.replacements, dtype)
    for module, rows in adapter.token_rows.items():
        _replace_rows(tensors, module, rows, dtype)

    places = Places({name: tensor.shape for name, tensor in tensors.items()})
    patches: dict[str, dict[Place, Update]] = defaultdict(dict)
    for module, update in adapter.updates.items():
        place = places.require(f"{module}.weight", update.shape[:: -1 if _flips(checkpoint, module) else 1])
        patches[place.tensor][place] = update
    if tied and _stays_tied(tensors, patches, tied):
        del tensors[HEAD]
        patches.pop(HEAD, None)
    elif tied:
        config = with_setting(config, "tie_word_embeddings", False)
    for name, held in patches.items():
        flipped = _flips(checkpoint, name.removesuffix(".weight"))
        tensors[name] = _merged(tensors[name], held, flipped, dtype or tensors[name].dtype)
    for name, tensor in checkpoint.tensors.items():
        if name in tensors and tensors[name].shape != tensor.shape:
            _require_one_vocabulary(tensors, name)
            config = with_setting(config, "vocab_size", tensors[name].shape[0])
    changed = frozenset(
        name for name, tensor in tensors.items() if tensor is not checkpoint.tensors.get(name)
    )
    source = AdaptedSource(checkpoint, adapter, changed)
    return replace(checkpoint, source=source, config=config, tensors=tensors)


def _require_one_vocabulary(tensors: dict[str, LazyTensor], resized: str) -> None:
    for name, tensor in tensors.items():
        if _has_token_rows(name) and tensor.shape[0] != tensors[resized].shape[0]:
            raise InputError(
                f"The adapter adds tokens to {resized}, and lacks their rows of {name}. "
                "Save it with both the embedding and the head in modules_to_save."
            )


def _has_token_rows(name: str) -> bool:
    return is_token_embedding(name.removesuffix(".weight")) or common_name(name).startswith("lm_head.")


def _tied_embedding(checkpoint: Checkpoint) -> str | None:
    if any(common_name(name) == HEAD for name in checkpoint.tensors):
        return None
    weights = (name for name in checkpoint.tensors if name.endswith(".weight"))
    return next((name for name in weights if is_token_embedding(name.removesuffix(".weight"))), None)


def _flips(checkpoint: Checkpoint, module: str) -> bool:
    return not checkpoint.is_mlx and is_conv1d(checkpoint.config, module)


def _replace_tensors(
    tensors: dict[str, LazyTensor], new: dict[str, LazyTensor], dtype: np.dtype | None
) -> None:
    places = Places({name: tensor.shape for name, tensor in tensors.items()})
    for name, tensor in new.items():
        shape = tensor.shape
        # Training may have added tokens.
        if _has_token_rows(name) and (place := places.get(name)):
            shape = (*place.shape[:1], *shape[1:])
        target = places.require(name, shape).tensor
        tensors[target] = _merged(tensor, {}, False, dtype or tensors[target].dtype)


def _replace_rows(
    tensors: dict[str, LazyTensor], module: str, rows: TokenRows, dtype: np.dtype | None
) -> None:
    """PEFT keeps a tied head in step with the trained rows of its embedding."""
    place = Places({name: tensor.shape for name, tensor in tensors.items()}).get(f"{module}.weight")
    if place is None or place.shape[1:] != rows.values.shape[1:] or max(rows.tokens) >= place.shape[0]:
        raise InputError(
            f"The model has no place for the adapter's trained tokens in {module}. "
            "If tokens were added, save the adapter with save_embedding_layers=True."
        )
    base, tokens = tensors[place.tensor], np.array(rows.tokens)

    def read(start: int, stop: int) -> np.ndarray:
        values, inside = base.read_rows(start, stop).astype(np.float32), (start <= tokens) & (tokens < stop)
        values[tokens[inside] - start] = rows.values.read()[inside]
        return values

    changed = LazyTensor.by_rows(base.shape, dtype or base.dtype, read)
    tensors |= {name: changed for name, tensor in tensors.items() if tensor is base}


def _stays_tied(tensors: dict[str, LazyTensor], patches: dict[str, dict[Place, Update]], tied: str) -> bool:
    ours, theirs = (list(patches.get(name, {}).values()) for name in (tied, HEAD))
    if len(ours) != len(theirs) or (ours and not ours[0].equals(theirs[0])):
        return False
    return tensors[tied] is tensors[HEAD] or np.array_equal(tensors[tied].read(), tensors[HEAD].read())


def _merged(base: LazyTensor, patches: dict[Place, Update], flipped: bool, dtype: np.dtype) -> LazyTensor:
    def read(start: int, stop: int) -> np.ndarray:
        values = base.read_flat(start, stop).astype(dtype)
        for place, update in patches.items():
            first, last = max(start, place.start), min(stop, place.start + math.prod(place.shape))
            if first < last:
                out = values[first - start : last - start]
                _merge_into(out, first - place.start, base, place, update, flipped)
        return values

    return LazyTensor(base.shape, dtype, read)


def _merge_into(
    out: np.ndarray, start: int, base: LazyTensor, place: Place, update: Update, flipped: bool
) -> None:
    """Fill `out` with the place's merged elements from `start` on."""
    left, right = update.left.read().astype(np.float64) * update.scale, update.right.read().astype(np.float64)
    if flipped:
        left, right = right.T, left.T
    rows, columns = place.shape
    first_row, last_row = start // columns, -(-(start + out.size) // columns)
    step = max(1, _BLOCK_ELEMENTS // columns)
    if flipped and update.magnitude:
        # DoRA's norms then run down the columns, and need every row.
        first_row, last_row, step = 0, rows, rows
    for row in range(first_row, last_row, step):
        end = min(row + step, last_row)
        block = left[row:end] @ right
        block += base.read_flat(place.start + row * columns, place.start + end * columns).reshape(block.shape)
        if update.magnitude:
            outputs = block.T if flipped else block
            magnitude = update.magnitude.read() if flipped else update.magnitude.read_flat(row, end)
            outputs *= (magnitude / np.linalg.norm(outputs, axis=1))[:, None]
        low, high = max(row * columns, start), min(end * columns, start + out.size)
        out[low - start : high - start] = block.reshape(-1)[low - row * columns : high - row * columns]


class AdaptedSource:
    """The base's files, with the adapter's tokenizer if it was saved with one."""

    def __init__(self, before: Checkpoint, merged: Adapter, changed: frozenset[str]) -> None:
        self.base, self.adapter = before, merged
        base, adapter = before.source, merged.source
        self.changed: frozenset[str] = changed | base.changed if isinstance(base, AdaptedSource) else changed
        """The tensors that differ from those in the files."""
        self.id, self.revision = base.id, base.revision
        self._holders = dict.fromkeys(base.files, base)
        if any(name == "tokenizer.json" or is_vocabulary(name) for name in adapter.files):
            self._holders = {name: base for name in base.files if not _TOKENIZER_FILE.fullmatch(name)}
            self._holders |= {name: adapter for name in adapter.files if _TOKENIZER_FILE.fullmatch(name)}
        self.files = {name: holder.files[name] for name, holder in self._holders.items()}
        read = [name for name in adapter.files if name.startswith("adapter")]
        self._adapter_version = json_sha256([adapter.id, *map(adapter.version, read)])
        # Tokenizers are loaded from one folder, so the two sources' files are linked into one.
        self._links = tempfile.TemporaryDirectory(prefix="mlx-assay-adapter-")

    def path(self, name: str) -> Path:
        link = Path(self._links.name, name)
        if not link.is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(self._holders[name].path(name))
        return link

    def read(self, name: str, start: int, stop: int) -> bytes:
        return self._holders[name].read(name, start, stop)

    def is_local(self, name: str) -> bool:
        return self._holders[name].is_local(name)

    def version(self, name: str) -> str:
        return f"{self._holders[name].version(name)}+{self._adapter_version}"
