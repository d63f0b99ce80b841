"""See through the channel scales that AWQ and its like fold into a matrix."""

from typing import NamedTuple

import numpy as np

from mlx_assay.quantize.kernel import NotFinite
from mlx_assay.verify.stored import Stored

_UNRELATED_COSINE = 0.35
# GPTQ adds error to a weight in order to take it from the outputs.
_MOST_NOISE = 3


class Rescaled(NamedTuple):
    """`rows × source × columns` is as near to the folder's weight as channel scales come."""

    rows: np.ndarray
    columns: np.ndarray
    unrelated: np.ndarray
    """For each row, whether it has next to nothing of the source's row in it."""


def fit_scales(got: np.ndarray, wanted: np.ndarray) -> Rescaled:
    """Alternating least squares, for `[..., rows, columns]`."""
    with np.errstate(all="ignore"):
        products, squares = got * wanted, np.square(wanted)
        # Starting from the sizes keeps a few large channels from deciding the first round.
        energy = np.einsum("...ij,...ij->...j", got, got)[..., None, :]
        columns = _positive(np.sqrt(energy / squares.sum(-2, keepdims=True)))
        cosines = np.einsum("...ij,...j->...i", products, 1 / columns[..., 0, :]) / np.sqrt(
            squares.sum(-1) * np.einsum("...ij,...ij,...j->...i", got, got, columns[..., 0, :] ** -2)
        )
        for _ in range(2):
            rows = _positive((products @ columns.mT) / (squares @ columns.mT**2))
            columns = _positive((rows.mT @ products) / (rows.mT**2 @ squares))
        sizes = squares.sum(-1)
        # A row that is all but empty in the source, such as an unused token's, may become anything small.
        matters = np.maximum(
            sizes, np.einsum("...ij,...ij->...i", got, got) * (sizes > 0)
        ) > 0.01 * np.median(sizes)
        return Rescaled(rows, columns, matters & ~(cosines > _UNRELATED_COSINE))


def plainly_rounded(stored: Stored, original: Stored, *, rescale: bool) -> np.ndarray:
    """The source's weight with the error that plain rounding adds, under the folder's channel scales."""
    wanted = original.floats()
    scales = _channel_scales(stored.floats(), wanted) if rescale and stored.width else None
    return _rounded(stored, wanted) if scales is None else _rounded(stored, wanted * scales) / scales


def denoised(stored: Stored, original: Stored) -> np.ndarray:
    """The folder's weight without what looks like rounding noise. If it has more than that, it is kept."""
    got, wanted = stored.floats(), original.floats()
    if not stored.width or (scales := _channel_scales(got, wanted)) is None:
        return got
    clean = wanted * scales
    is_noise = np.linalg.norm(got - clean) <= _MOST_NOISE * np.linalg.norm(_rounded(stored, clean) - clean)
    return clean if is_noise else got


def _channel_scales(got: np.ndarray, wanted: np.ndarray) -> np.ndarray | None:
    fitted = fit_scales(got, wanted)
    return fitted.rows * fitted.columns if fitted.unrelated.mean() < 0.1 else None


def _rounded(stored: Stored, values: np.ndarray) -> np.ndarray:
    rows = values.reshape(-1, *(stored.shape[-1:] or (1,)))
    result = np.empty(rows.shape, np.float32)
    try:
        for start, stop in stored.chunks():
            stored.decode(stored.encode(rows[start:stop]), result[start:stop])
    except NotFinite:
        return values
    return result.reshape(stored.shape)


def _positive(scales: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(scales) & (scales > 1e-4), scales, np.float32(1))
