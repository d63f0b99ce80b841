"""A checkpoint whose tensors have an adapter folded in as they are read."""

import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from mlx_assay.checkpoint.companions import is_vocabulary
from mlx_assay.checkpoint.config import with_setting
from mlx_assay.checkpoint.lora.files import Adapter, Edit, TokenRows, Update, is_token_embedding, open_adapter
from mlx_assay.checkpoint.lora.places import HEAD, Place, Places, common_name
from mlx_assay.checkpoint.lora.starts import as_plain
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

Patches = dict[Place, Update | Edit]
Rows = Callable[[int, int], np.ndarray]
"""Gives a place's merged rows from one to before another, in float64."""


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
    patches: dict[str, Patches] = defaultdict(dict)
    for module, update in without_starts(adapter, checkpoint).updates.items():
        place = _place_of(update, module, places, checkpoint)
        patches[place.tensor][place] = update
    for place, edit in _placed_edits(adapter, places, checkpoint):
        patches[place.tensor][place] = edit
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


def without_starts(adapter: Adapter, base: Checkpoint) -> Adapter:
    """A PiSSA or OLoRA adapter as plain LoRA for this base. Any other adapter stays as it is."""
    if not (start := adapter.start):
        return adapter
    # Of quantized weights, PEFT decodes only those of bitsandbytes, and only for OLoRA.
    if base.decoded_from and (start, base.decoded_from) != ("olora", "bitsandbytes"):
        raise InputError(
            f"init_lora_weights={start} takes a part out of the exact base weights, and this model's are "
            "quantized. Give the float model that the adapter was trained on."
        )
    # A saved copy of a weight has lost its part already, and PEFT loads it over its own result.
    copied = {common_name(name) for name in adapter.base_copies}
    if _tied_embedding(base) and HEAD in {common_name(f"{name}.weight") for name in adapter.updates} - copied:
        raise InputError(
            f"init_lora_weights={start} on a tied head changes the embedding too, and the adapter lacks the "
            "result. Save it with save_embedding_layers=True."
        )
    places, updates = Places({name: tensor.shape for name, tensor in base.tensors.items()}), {}
    for module, update in adapter.updates.items():
        if update.start and common_name(f"{module}.weight") not in copied:
            place = _place_of(update, module, places, base)
            updates[module] = as_plain(
                update, _run(base.tensors[place.tensor], place), flipped=_flips(base, module)
            )
        else:
            updates[module] = replace(update, start=None)
    return replace(adapter, updates=updates)


def _run(whole: LazyTensor, place: Place) -> LazyTensor:
    return LazyTensor(
        place.shape, whole.dtype, lambda a, b: whole.read_flat(place.start + a, place.start + b)
    )


def _place_of(update: Update, module: str, places: Places, checkpoint: Checkpoint) -> Place:
    return places.require(f"{module}.weight", update.shape[:: -1 if _flips(checkpoint, module) else 1])


def _placed_edits(adapter: Adapter, places: Places, checkpoint: Checkpoint) -> Iterator[tuple[Place, Edit]]:
    for name, edit in adapter.edits.items():
        module, _, kind = name.rpartition(".")
        place, shape = places.get(name), edit.values.shape[:: -1 if _flips(checkpoint, module) else 1]
        if place is None and kind == "bias":
            if edit.operation is np.multiply:
                continue
            raise InputError(
                f"lora_bias adds a bias to {module}, and the model has none there, so PEFT cannot merge it "
                "either. Train without lora_bias, or only on layers that have a bias."
            )
        if place and len(place.shape) == len(shape):
            shape = tuple(theirs if own == 1 else own for own, theirs in zip(shape, place.shape, strict=True))
        yield places.require(name, shape), edit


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


def _stays_tied(tensors: dict[str, LazyTensor], patches: dict[str, Patches], tied: str) -> bool:
    match [list(patches.get(name, {}).values()) for name in (tied, HEAD)]:
        case [[], []]:
            pass
        case [[Update() as ours], [Update() as theirs]] if ours.equals(theirs):
            pass
        case _:
            return False
    return tensors[tied] is tensors[HEAD] or np.array_equal(tensors[tied].read(), tensors[HEAD].read())


def _merged(base: LazyTensor, patches: Patches, flipped: bool, dtype: np.dtype) -> LazyTensor:
    mergers = {place: _merger(_run(base, place), patch, flipped) for place, patch in patches.items()}

    def read(start: int, stop: int) -> np.ndarray:
        values = base.read_flat(start, stop).astype(dtype)
        for place, merger in mergers.items():
            first, last = max(start, place.start), min(stop, place.start + math.prod(place.shape))
            if first < last:
                _fill(values[first - start : last - start], first - place.start, merger(), place.shape[-1])
        return values

    return LazyTensor(base.shape, dtype, read)


def _fill(out: np.ndarray, start: int, rows: Rows, columns: int) -> None:
    """Fill `out` with the merged elements from `start` on."""
    for row, end in _blocks(start // columns, -(-(start + out.size) // columns), columns):
        low, high = max(row * columns, start), min(end * columns, start + out.size)
        out[low - start : high - start] = rows(row, end).reshape(-1)[
            low - row * columns : high - row * columns
        ]


def _blocks(first: int, last: int, columns: int) -> Iterator[tuple[int, int]]:
    step = max(1, _BLOCK_ELEMENTS // columns)
    return ((row, min(row + step, last)) for row in range(first, last, step))


def _merger(base: LazyTensor, patch: Update | Edit, flipped: bool) -> Callable[[], Rows]:
    """Each read loads the patch anew, so that an adapter is never in memory whole."""
    if isinstance(patch, Edit):
        return partial(_edited, base, patch, flipped)
    summed, magnitude = partial(_summed, base, patch, flipped), patch.magnitude
    if magnitude is None:
        return summed

    @cache
    def column_gains() -> np.ndarray:
        rows, blocks = summed(), _blocks(0, *base.shape)
        return magnitude.read() / np.sqrt(sum(np.square(rows(*block)).sum(axis=0) for block in blocks))

    def normed(rows: Rows, row: int, end: int) -> np.ndarray:
        block = rows(row, end)
        if flipped != patch.by_columns:
            return block * column_gains()
        return block * (magnitude.read_flat(row, end) / np.linalg.norm(block, axis=1))[:, None]

    return lambda: partial(normed, summed())


def _edited(base: LazyTensor, edit: Edit, flipped: bool) -> Rows:
    values = edit.values.read().astype(np.float64)
    spread = np.atleast_2d(np.broadcast_to(values.T if flipped else values, base.shape))
    return lambda row, end: edit.operation(base.read_rows(row, end).astype(np.float64), spread[row:end])


def _summed(base: LazyTensor, update: Update, flipped: bool) -> Rows:
    left, right = update.left.read().astype(np.float64) * update.scale, update.right.read().astype(np.float64)
    if flipped:
        left, right = right.T, left.T

    def rows(row: int, end: int) -> np.ndarray:
        block = left[row:end] @ right
        block += base.read_rows(row, end)
        return block

    return rows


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
