"""Take a LoRA adapter through the moves of its model's tensors, and through its changes of basis."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.checkpoint.locate import open_source
from mlx_assay.checkpoint.lora.files import ADAPTER_CONFIG, Adapter, Update, is_token_embedding
from mlx_assay.checkpoint.lora.places import HEAD, common_name
from mlx_assay.checkpoint.text import read_json
from mlx_assay.disk import user_path
from mlx_assay.errors import InputError
from mlx_assay.transforms.basis import (
    ORIGINAL,
    STREAM,
    Basis,
    Steps,
    basis_id,
    basis_of,
    fits,
    steps_by_tensor,
    through,
    undone,
)
from mlx_assay.transforms.moves import Join, Move, Rename, Separate, tensors_of

_MERGE_FIRST = "Convert the adapter's own model with --adapter."

Updates = dict[str, Update]
"""By the name of the weight."""


def moved_adapter(adapter: Adapter, moves: Sequence[Move]) -> Adapter:
    """The same change, for the moved tensors. An adapter that is for them already stays as it is."""
    updates = {f"{module}.weight": update for module, update in adapter.updates.items()}
    replacements, copies, edits = adapter.replacements, adapter.base_copies, adapter.edits
    for move in moves:
        if isinstance(move, Rename):
            updates = {move.name(name): update for name, update in updates.items()}
            replacements = {move.name(name): tensor for name, tensor in replacements.items()}
            copies = {move.name(name): tensor for name, tensor in copies.items()}
            edits = {move.name(name): edit for name, edit in edits.items()}
        elif isinstance(move, Join):
            _require_movable(move.parts, updates, edits)
            _join(updates, move)
        elif isinstance(move, Separate):
            _require_movable([move.whole], updates, edits)
            _separate(updates, move)
    updates = {name.removesuffix(".weight"): update for name, update in updates.items()}
    return replace(adapter, updates=updates, replacements=replacements, base_copies=copies, edits=edits)


def _require_movable(modules: Sequence[str], updates: Updates, edits: Iterable[str]) -> None:
    bound = [*edits, *(name for name, update in updates.items() if update.start)]
    if found := next((module for module in modules if any(tensors_of(module, bound))), None):
        raise InputError(
            f"This folder fuses or splits {found}, which only plain LoRA and DoRA can follow. {_MERGE_FIRST}"
        )


def way_into(adapter: Adapter, basis: Basis, *, back: bool = False) -> Basis:
    """From the adapter's basis to a folder's or, with `back`, to that of the folder's original."""
    own, wanted = _trained_in(adapter, basis), () if back else basis
    return () if basis_id(own) == basis_id(wanted) else (*undone(own), *wanted)


def _trained_in(adapter: Adapter, likely: Basis) -> Basis:
    """PEFT trains on an original. Our adapters name their basis, and mlx-lm's only the folder that has it."""
    config = (
        read_json(adapter.source.path(ADAPTER_CONFIG)) if adapter.layout != "peft" else {"basis": ORIGINAL}
    )
    named = config.get("basis")
    if named in (ORIGINAL, basis_id(likely)):
        return () if named == ORIGINAL else likely
    if not (named or likely or (adapter.base and user_path(adapter.base).is_dir())):
        return ()
    unknown = InputError(
        f"The adapter's basis may not be the model's, and its own model, {adapter.base!r}, does not tell. "
        f'Set "model" in its {ADAPTER_CONFIG} to the folder that it was trained on.'
    )
    try:
        own = basis_of(open_source(adapter.base)) if adapter.base else None
    except InputError as error:
        if named or likely:
            raise unknown from error
        return ()
    if own is None or named not in (None, basis_id(own)):
        raise unknown
    return own


def rebased_adapter(adapter: Adapter, way: Basis) -> Adapter:
    """The same change, for weights that have gone this way. The adapter must have the folder's modules."""
    if not way:
        return adapter
    if adapter.edits or adapter.start:
        raise InputError(
            "IA3, lora_bias, PiSSA and OLoRA cannot be mapped into another basis, and this model is in one. "
            f"{_MERGE_FIRST}"
        )
    steps = {common_name(name): own for name, own in steps_by_tensor(way).items()}
    # A tied head goes where its embedding does.
    for name in (name for name in list(steps) if is_token_embedding(name.removesuffix(".weight"))):
        steps.setdefault(HEAD, steps[name])

    def changed(name: str, tensor: LazyTensor, *axes: int) -> LazyTensor:
        key, expert = common_name(name), 0
        if key not in steps and (one := re.fullmatch(r"(.+)\.experts\.(\d{1,9})\.(.+)", key)):
            key, expert = f"{one[1]}.switch_mlp.{one[3]}", int(one[2])
        own: Steps = [step for step in steps.get(key, ()) if step[1].axis in (axes or (-2, -1))]
        if not own:
            return tensor
        if len(tensor.shape) > 2 or not all(fits(tensor.shape, *step, of_one_expert=True) for step in own):
            raise InputError(f"The adapter's {name} does not fit the model. Check that it was trained on it.")
        return LazyTensor.of(through(tensor.read(), own, expert))

    is_rotated = any(change.kind == "mix" for change, _ in steps.get(STREAM, ()))
    for name, tensor in adapter.replacements.items():
        if is_rotated and len(tensor.shape) == 1 and name.endswith(".weight") and common_name(name) in steps:
            raise InputError(
                f"The adapter replaces {name}, and this model has its norms folded away. {_MERGE_FIRST}"
            )
    updates = {}
    for module, update in adapter.updates.items():
        name = f"{module}.weight"
        if update.magnitude:
            raise InputError(
                f"DoRA's norms hold in one basis only, and this model is in another. {_MERGE_FIRST}"
            )
        updates[module] = replace(
            update, left=changed(name, update.left, -2), right=changed(name, update.right, -1)
        )
    return replace(
        adapter,
        updates=updates,
        replacements={name: changed(name, tensor) for name, tensor in adapter.replacements.items()},
        base_copies={name: changed(name, tensor) for name, tensor in adapter.base_copies.items()},
        token_rows={
            module: rows._replace(values=changed(f"{module}.weight", rows.values, -1))
            for module, rows in adapter.token_rows.items()
        },
    )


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
