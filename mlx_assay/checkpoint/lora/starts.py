"""Make a PiSSA or OLoRA update into a plain one of twice the rank.

Both start from a part of the base weight, which they take out of it. The adapter holds only what that part
became in training, so the part is found again here, and subtracted.

PiSSA takes the largest singular values (Meng et al., 2024, arXiv:2404.02948). OLoRA takes the first columns
of a QR decomposition, times the adapter's scale (Büyükakyüz, 2024, arXiv:2406.01775).
"""

import hashlib
import tempfile
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from mlx_assay.checkpoint.lora.files import Update
from mlx_assay.checkpoint.lora.methods import Start
from mlx_assay.checkpoint.tensor import LazyTensor

_BLOCK_ELEMENTS = 1 << 22
_FLOAT32 = np.dtype("float32")
# A decomposition holds a whole weight, and a writer's threads may all ask for the same one.
_DECOMPOSING = threading.Lock()


def as_plain(update: Update, weight: LazyTensor, *, flipped: bool) -> Update:
    """`weight` is the base's, and is stored as `[columns, rows]` if `flipped`. Nothing is read yet."""
    if (start := update.start) is None:
        return update
    (rows, columns), rank = update.shape, update.rank

    @cache
    def file() -> Path:
        return _decomposed(weight.read().T if flipped else weight.read(), start, rank)

    def taken_out() -> np.ndarray:
        with _DECOMPOSING:
            return np.fromfile(file(), _FLOAT32).reshape(-1, rank)

    def left(first: int, last: int) -> np.ndarray:
        own = taken_out()[:rows] * (update.scale if start == "olora" else 1)
        return np.hstack([update.left.read() * update.scale, -own])[first:last]

    def right(first: int, last: int) -> np.ndarray:
        return np.vstack([update.right.read(), taken_out()[rows:].T])[first:last]

    return Update(
        LazyTensor.by_rows((rows, 2 * rank), _FLOAT32, left),
        LazyTensor.by_rows((2 * rank, columns), _FLOAT32, right),
        1.0,
        update.magnitude,
    )


def _decomposed(weight: np.ndarray, start: Start, rank: int) -> Path:
    """A file of `[rows + columns, rank]` floats: the part's left factor, above its right one transposed.

    A job merges its adapter several times over, and a large weight takes seconds. The factors wait on disk,
    so that memory does not grow with the model.
    """
    digest = hashlib.sha256(np.ascontiguousarray(weight).view(np.uint8).data).hexdigest()
    path = Path(_scratch().name, f"{start}-{rank}-{len(weight)}-{digest}")
    if not path.exists():
        is_turned = start == "pissa" and weight.shape[0] > weight.shape[1]
        wide = weight.T if is_turned else weight
        if start == "olora":
            basis = np.linalg.qr(weight[:, :rank].astype(np.float64))[0]
        else:
            basis = np.linalg.eigh(sum(block @ block.T for block in _columns(wide)))[1][:, -rank:]
        factors = [basis, np.vstack([block.T @ basis for block in _columns(wide)])]
        path.write_bytes(np.vstack(factors[::-1] if is_turned else factors).astype(_FLOAT32).tobytes())
    return path


def _columns(matrix: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, _BLOCK_ELEMENTS // len(matrix))
    return (matrix[:, first : first + step].astype(np.float64) for first in range(0, matrix.shape[1], step))


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="mlx-assay-adapter-")
