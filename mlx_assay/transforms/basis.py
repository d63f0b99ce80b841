"""Changes of basis that fold into the weights: the tensors that write some channels take a change, and those
that read them take its inverse.

A folder keeps its changes in one file. `verify` replays them on the source, and adapters go through them.
"""

import hashlib
import json
import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.text import check_format
from mlx_assay.errors import InputError
from mlx_assay.transforms.transform import Transform

BASIS = "basis.tensors"
"""A folder's changes of basis. It is a safetensors file, under a name that no runtime takes for weights."""
FORMAT = 1
CHANGED_BASIS = Transform(
    "basis", f"Channels are reordered, scaled and mixed, which keeps the function. {BASIS} says how."
)
ORIGINAL = "original"
STREAM = "residual stream"
"""Stands for a tensor in a `Side`: the hidden states between the blocks."""

_FLOAT32 = np.dtype("float32")
# Calibration knows a weight by its very bits, and a BLAS rounds a row differently among other rows.
# So rows are always mixed in the same runs of this many.
_MIXED_ROWS = 64
Kind = Literal["order", "scale", "mix"]


class Side(NamedTuple):
    """Where one tensor holds the channels."""

    tensor: str
    axis: Literal[-2, -1]
    reads: bool = False
    start: int = 0
    runs: int = 1
    """The axis is cut into this many equal runs, and each has its share of the channels from `start` on."""
    repeats: int = 1
    """How many neighbouring heads share each matrix of a mix."""
    offset: float = 0.0
    """1 for a norm that multiplies by `1 + weight`."""

    def places(self, length: int, count: int) -> np.ndarray:
        """Of `count` channels, along an axis of this length."""
        firsts = np.arange(self.runs) * (length // self.runs) + self.start
        return (firsts[:, None] + np.arange(count // self.runs)).reshape(-1)


class Change(NamedTuple):
    kind: Kind
    values: np.ndarray
    """An order or scales `[experts, channels]`, with 1 for all alike, or a mix `[heads, size, size]`."""
    sides: tuple[Side, ...]

    def inverse(self) -> "Change":
        if self.kind == "order":
            return self._replace(values=self.values.argsort())
        return self._replace(values=_inverted(self.values) if self.kind == "mix" else 1 / self.values)

    def channels(self, side: Side) -> int:
        return self.values.shape[1] * (len(self.values) * side.repeats if self.kind == "mix" else 1)

    def applied(self, array: np.ndarray, side: Side, expert: int = 0) -> np.ndarray:
        """For one expert's float32 matrix. A vector is a matrix of one row."""
        count, length = self.channels(side), array.shape[side.axis]
        if count == length:
            return self._of_all(array, side, expert)
        here = (..., side.places(length, count)) + (slice(None),) * (side.axis == -2)
        array = array.copy()
        array[here] = self._of_all(array[here], side, expert)
        return array

    def _of_all(self, array: np.ndarray, side: Side, expert: int) -> np.ndarray:
        if self.kind == "mix":
            matrices = _inverted(self.values).swapaxes(1, 2) if side.reads else self.values
            matrices = matrices.repeat(side.repeats, 0)
            heads = (array if side.axis == -2 else array.T).reshape(*matrices.shape[:2], -1)
            runs = np.split(heads, range(_MIXED_ROWS, heads.shape[-1], _MIXED_ROWS), -1)
            mixed = np.concatenate([matrices @ run for run in runs], -1).reshape(array.shape[side.axis], -1)
            return mixed if side.axis == -2 else mixed.T
        values = self.values[expert % len(self.values)]
        if self.kind == "order":
            return array.take(values, side.axis)
        factors = (1 / values if side.reads else values).reshape((-1, 1) if side.axis == -2 else -1)
        return (array + side.offset) * factors - side.offset if side.offset else array * factors


Basis = Sequence[Change]
Steps = list[tuple[Change, Side]]


def _inverted(matrices: np.ndarray) -> np.ndarray:
    return np.linalg.inv(matrices.astype(np.float64)).astype(_FLOAT32)


def undone(basis: Basis) -> list[Change]:
    return [change.inverse() for change in reversed(basis)]


def steps_by_tensor(basis: Basis) -> dict[str, Steps]:
    steps = defaultdict(list)
    for change in basis:
        for side in change.sides:
            steps[side.tensor].append((change, side))
    return dict(steps)


def through(array: np.ndarray, steps: Iterable[tuple[Change, Side]], expert: int = 0) -> np.ndarray:
    """One expert's matrix after these steps, in float32."""
    array = array.astype(_FLOAT32, copy=False)
    for change, side in steps:
        array = change.applied(array, side, expert)
    return np.ascontiguousarray(array)


def in_stream(hidden: np.ndarray, basis: Basis) -> np.ndarray:
    """The source's hidden states `[..., channels]`, as the model in the new basis has them."""
    steps = [(change, side) for change in basis for side in change.sides if side.tensor == STREAM]
    if not (steps and all(fits(hidden.shape, *step) for step in steps)):
        return hidden
    return through(hidden.reshape(-1, hidden.shape[-1]), steps).reshape(hidden.shape)


def rebased(tensors: Mapping[str, LazyTensor], basis: Basis) -> dict[str, LazyTensor]:
    """The tensors that the changes touch, in the new basis. Each is computed when it is read."""
    steps, computing = steps_by_tensor(basis), threading.Lock()
    steps.pop(STREAM, None)
    for name, own in steps.items():
        if name not in tensors or not all(fits(tensors[name].shape, *step) for step in own):
            raise InputError(f"{BASIS} does not fit this model's {name}. Convert the model again.")

    # Two results are kept, because threads read the end of one tensor and the start of the next together.
    @lru_cache(maxsize=2)
    def whole(name: str, expert: int, height: int) -> np.ndarray:
        return through(tensors[name].read_rows(expert * height, (expert + 1) * height), steps[name], expert)

    def rows(name: str, start: int, stop: int) -> np.ndarray:
        tensor, own = tensors[name], steps[name]
        experts = max(len(change.values) if change.kind != "mix" else 1 for change, _ in own)
        if experts == 1 and all(side.axis == -1 for _, side in own):
            first, last = start - start % _MIXED_ROWS, stop + -stop % _MIXED_ROWS
            last = min(last, math.prod(tensor.shape[:-1]))
            return through(tensor.read_rows(first, last), own)[start - first : stop - first]
        # A matrix of the experts' biases has one row for each.
        height = 1 if tensor.shape[:-1] == (experts,) else tensor.shape[-2]
        with computing:
            parts = [
                whole(name, expert, height)[max(start - expert * height, 0) : stop - expert * height]
                for expert in range(start // height, -(-stop // height))
            ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return {name: LazyTensor.by_rows(tensors[name].shape, _FLOAT32, partial(rows, name)) for name in steps}


def fits(shape: tuple[int, ...], change: Change, side: Side, *, of_one_expert: bool = False) -> bool:
    if len(shape) < -side.axis:
        return False
    count, length = change.channels(side), shape[side.axis]
    is_shared = of_one_expert or change.kind == "mix" or len(change.values) == 1
    in_runs = not count % side.runs and 0 <= side.start <= length // side.runs - count // side.runs
    return in_runs and (is_shared or (len(shape) > 1 and len(change.values) == shape[0]))


def encode_basis(basis: Basis) -> bytes:
    """A safetensors file, whose tensor `"i"` holds the values of change `i`."""
    listed = {"format": FORMAT, "changes": [(change.kind, change.sides) for change in basis]}
    values = {str(index): np.ascontiguousarray(change.values) for index, change in enumerate(basis)}
    return save(values, {"basis": json.dumps(listed, separators=(",", ":"))})


def basis_id(basis: Basis) -> str:
    """How an adapter's config names the basis that it is for."""
    return hashlib.sha256(encode_basis(basis)).hexdigest() if basis else ORIGINAL


def read_basis(path: Path) -> list[Change]:
    from pydantic import TypeAdapter

    try:
        with safe_open(path, "numpy") as file:
            listed = json.loads(file.metadata()["basis"])
            check_format(listed["format"], FORMAT, path)
            changes = enumerate(
                TypeAdapter(list[tuple[Kind, tuple[Side, ...]]]).validate_python(listed["changes"])
            )
            return [_checked(Change(kind, file.get_tensor(str(at)), sides)) for at, (kind, sides) in changes]
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged. Download it again, or convert the model again.") from error


def basis_of(source: Source) -> list[Change]:
    """The way from the original model's basis to this folder's."""
    return read_basis(source.path(BASIS)) if BASIS in source.files else []


def _checked(change: Change) -> Change:
    kind, values, sides = change
    if any(min(side.runs, side.repeats) < 1 for side in sides):
        raise ValueError("A side has no channels")
    is_sound = values.ndim == 2 + (kind == "mix") and math.prod(values.shape) > 0
    if is_sound and kind == "order":
        is_sound = values.dtype == np.int32 and bool((np.sort(values) == np.arange(values.shape[1])).all())
    elif is_sound:
        with np.errstate(all="ignore"):
            is_sound = values.dtype == _FLOAT32 and bool(np.isfinite([values, change.inverse().values]).all())
    if not is_sound:
        raise ValueError(f"Its {kind} has no inverse")
    return change
