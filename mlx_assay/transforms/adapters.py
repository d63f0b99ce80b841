"""Take a LoRA adapter through the moves of its model's tensors."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.checkpoint.lora.files import Adapter, Update
from mlx_assay.errors import InputError
from mlx_assay.transforms.moves import Join, Move, Rename, Separate, tensors_of

Updates = dict[str, Update]
"""By the name of the weight."""


def moved_adapter(adapter: Adapter, moves: Sequence[Move]) -> Adapter:
    """The same change, for the moved tensors. An adapter that is for them already stays as it is."""
    updates = {f"{module}.weight": update for module, update in adapter.updates.items()}
    replacements, copies = adapter.replacements, adapter.base_copies
    for move in moves:
        if isinstance(move, Rename):
            updates = {move.name(name): update for name, update in updates.items()}
            replacements = {move.name(name): tensor for name, tensor in replacements.items()}
            copies = {move.name(name): tensor for name, tensor in copies.items()}
        elif isinstance(move, Join):
            _join(updates, move)
        elif isinstance(move, Separate):
            _separate(updates, move)
    updates = {name.removesuffix(".weight"): update for name, update in updates.items()}
    return replace(adapter, updates=updates, replacements=replacements, base_copies=copies)


def _separate(updates: Updates, move: Separate) -> None:
    """Each part takes its rows of the left factor, and shares the right one."""
    for parent, _ in list(tensors_of(move.whole, updates)):
        whole = updates.pop(f"{parent}{move.whole}.weight")
        _require_rows(f"{parent}{move.whole}", whole, sum(move.rows))
        lefts = move.separated(_array(whole.left))
        magnitudes = move.separated(_array(whole.magnitude)) if whole.magnitude else None
        for index, part in enumerate(move.parts):
            magnitude = _lazy(magnitudes[index]) if magnitudes else None
            updates[f"{parent}{part}.weight"] = replace(whole, left=_lazy(lefts[index]), magnitude=magnitude)


def _join(updates: Updates, move: Join) -> None:
    """The ranks add up: the right factors are stacked, and each part has its own columns of the left one."""
    for parent in sorted({parent for part in move.parts for parent, _ in tensors_of(part, updates)}):
        parts = [updates.pop(f"{parent}{part}.weight", None) for part in move.parts]
        given = [part for part in parts if part]
        magnitudes = [_array(part.magnitude) for part in given if part.magnitude]
        if len({part.shape[1] for part in given}) > 1 or 0 < len(magnitudes) < len(parts):
            raise InputError(
                f"This folder fuses {', '.join(move.parts)}, and the adapter does not treat them alike. "
                "Convert the original model with --adapter."
            )
        ends = list(accumulate(part.rank if part else 0 for part in parts))
        lefts = [mx.zeros((rows, ends[-1])) for rows in move.rows]
        scale = max(part.scale for part in given) or 1.0
        for name, part, left, end in zip(move.parts, parts, lefts, ends, strict=True):
            if part:
                _require_rows(f"{parent}{name}", part, len(left))
                left[:, end - part.rank : end] = _array(part.left) * (part.scale / scale)
        right = mx.concatenate([_array(part.right) for part in given])
        magnitude = _lazy(move.joined(magnitudes)) if magnitudes else None
        whole = Update(_lazy(move.joined(lefts)), _lazy(right), scale, magnitude)
        updates[f"{parent}{move.whole}.weight"] = whole


def _require_rows(module: str, update: Update, rows: int) -> None:
    if update.shape[0] != rows:
        raise InputError(
            f"The adapter's {module} has {update.shape[0]} rows, and the model's {rows}. "
            "Check that it was trained on this model."
        )


def _array(tensor: LazyTensor) -> mx.array:
    return mx.array(tensor.read().astype(np.float32))


def _lazy(array: mx.array) -> LazyTensor:
    return LazyTensor.of(np.array(array))
