"""A tensor that we decoded or merged, held against the result of code that we did not write.

The conversion and the reference read a source through the same decoders and the same merge. A bug in those
would be on both sides of the comparison, and cancel.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

from mlx_assay.checkpoint import LazyTensor

# Summing in another order, in float32, as a share of the tensor's largest weight.
_NOISE = 1e-5
_BLOCK = 1 << 22


class Opinion(NamedTuple):
    tensor: str
    by: str
    """Whose code gave it, such as `PEFT`. Empty if nobody's did."""
    error: float = 0.0
    """The largest difference that rounding does not explain, as a share of the largest weight."""
    shared: str = ""
    """A sentence on why the opinion is missing, or is not wholly another's."""


def to_torch(array: np.ndarray) -> torch.Tensor:
    """A copy, in the same dtype. NumPy and PyTorch share the names of bfloat16 and the 8-bit floats."""
    flat = torch.from_numpy(np.array(array).reshape(-1).view(np.uint8))
    return flat.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def unexplained_error(ours: LazyTensor, theirs: torch.Tensor) -> float:
    """See `Opinion.error`. Each side may have rounded to its own dtype."""
    if ours.shape != theirs.shape:
        return np.inf
    precision, flat = ml_dtypes.finfo(ours.dtype), theirs.detach().reshape(-1)
    rounding = float(precision.eps) + torch.finfo(theirs.dtype).eps
    worst = largest = np.float32(0)
    for start in range(0, ours.size, _BLOCK):
        expected = flat[start : start + _BLOCK].float().cpu().numpy()
        found = ours.read_flat(start, start + len(expected)).astype(np.float32)
        with np.errstate(invalid="ignore"):
            is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
            excess = np.where(is_same, 0, np.abs(found - expected) - rounding * np.abs(expected))
        worst = np.maximum(worst, excess.max())
        largest = max(largest, np.abs(expected).max(where=np.isfinite(expected), initial=0))
    if worst <= _NOISE * largest + float(precision.smallest_subnormal):
        return 0.0
    return float(worst / largest) if largest and np.isfinite(worst) else np.inf


def first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:200]}"
