"""Keep the grid that quantization-aware training (Jacob et al., 2018, arXiv:1712.05877) left a weight on.

Plain rounding spreads a group's codes from its least weight to its greatest. That is another grid, so it
would throw the training away. No config tells of the trained grid: it is found from each group's values.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mlx_assay.quantize.rtn import quantize
from mlx_assay.quantize.width import Width

# In steps. Rounding to bfloat16 moves a weight by up to 1/32 of a 4-bit step, and a wrong step leaves 1/8.
_SYMMETRIC_SLACK = 1 / 16
# With an offset, or more levels, rounding adds more. Floats that lie on no grid still fit under 1 in 10^15.
_WIDE_SLACK = 1 / 7
_SCREENED = 8


class GroupGrids(NamedTuple):
    """`weight = scale · code + bias`, for `[groups, group size]`."""

    found: np.ndarray
    codes: np.ndarray
    scales: np.ndarray
    biases: np.ndarray


def lies_on_grid(sample: np.ndarray, width: Width) -> bool:
    """Whether every group of these weights has a grid that the width holds. Constant groups prove nothing."""
    if width.mode != "affine" or not sample.size or sample.size % width.group_size:
        return False
    groups = sample.astype(np.float32).reshape(-1, width.group_size)
    if not np.isfinite(groups).all() or (groups == groups[:, :1]).all():
        return False
    return bool(_grids(groups[:1], width.bits).found.all() and _grids(groups, width.bits).found.all())


def quantize_on_grid(rows: np.ndarray, width: Width) -> list[np.ndarray]:
    """As `quantize`, but a group that lies on a grid keeps it. Each group is decided alone."""
    words, scales, biases = (np.array(part) for part in quantize(rows, width))
    grids = _grids(rows.astype(np.float32).reshape(-1, width.group_size), width.bits)
    found = grids.found
    words.reshape(len(found), -1)[found] = _packed(grids.codes[found], width.bits)
    scales.reshape(-1)[found], biases.reshape(-1)[found] = grids.scales[found], grids.biases[found]
    return [words, scales, biases]


def is_grid_kept(parts: list[np.ndarray], rows: np.ndarray, width: Width) -> bool:
    """Whether `parts` are the very bytes that `quantize_on_grid` gives for these rows."""

    def agree(count: int) -> bool:
        made = quantize_on_grid(rows[:count].astype(parts[1].dtype), width)
        return all(
            ours.tobytes() == theirs[:count].tobytes() for ours, theirs in zip(made, parts, strict=True)
        )

    # One row rules out a calibrated weight at little cost.
    return width.mode == "affine" and agree(1) and agree(len(rows))


def _grids(groups: np.ndarray, bits: int) -> GroupGrids:
    count = len(groups)
    grids = GroupGrids(
        np.zeros(count, bool), np.zeros(groups.shape, np.uint8), np.zeros(count), np.zeros(count)
    )
    low, high = groups.min(axis=1), groups.max(axis=1)
    grids.found[low == high], grids.biases[:] = True, low
    for is_symmetric, steps in _candidates(bits):
        if not len(left := np.flatnonzero(~grids.found)):
            break
        least, most = low[left], high[left]
        if not is_symmetric:
            origin, step = least, (most - least) / steps
        elif steps & (steps - 1) == 0 and steps >= min(8, 1 << bits - 1):
            # As in GGUF's Q4_0, the largest weight, of either sign, takes the code that has no opposite.
            origin, step = np.zeros_like(least), np.where(most > -least, most, least) / -steps
        else:
            origin, step = np.zeros_like(least), np.maximum(most, -least) / steps
        slack = _SYMMETRIC_SLACK if is_symmetric and steps <= 16 else _WIDE_SLACK
        # A few weights rule out most groups.
        for columns in (_SCREENED, None):
            with np.errstate(all="ignore"):
                places = (groups[left, :columns] - origin[:, None]) / step[:, None]
                codes = np.rint(places)
                fits = np.abs(places - codes).max(axis=1) <= slack
            left, origin, step, codes = left[fits], origin[fits], step[fits], codes[fits]
        if not len(left):
            continue
        zero = max(min(8, 1 << bits - 1), 1 << (steps - 1).bit_length()) if is_symmetric else 0
        fits = codes.max(axis=1, initial=0) + zero < 1 << bits
        left, step, codes = left[fits], step[fits], codes[fits]
        grids.found[left], grids.codes[left] = True, codes + zero
        if is_symmetric:
            # Dividing by a power of two is exact. Any other step has the largest weight's rounding in it.
            scales = step if steps & (steps - 1) == 0 else _slopes(codes, groups[left])
            grids.scales[left], grids.biases[left] = scales, -zero * scales
        else:
            centre = codes.mean(axis=1, dtype=np.float64)
            grids.scales[left] = scales = _slopes(codes - centre[:, None], groups[left])
            grids.biases[left] = groups[left].mean(axis=1, dtype=np.float64) - scales * centre
    return grids


def _candidates(bits: int) -> Iterator[tuple[bool, int]]:
    """Symmetric grids by the code of the largest weight, and then others by the steps from least to greatest.

    Training learns the scales, so a group need not reach the ends of its grid.
    """
    half = 1 << bits - 1
    yield from ((True, steps) for steps in (8, *range(1, 8), 16, 15, 32, 31, 127, 128) if steps <= half)
    yield from ((False, steps) for steps in (*range(15, 0, -1), 31, 63, 255) if steps < 2 * half)


def _slopes(codes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Least squares through the origin, for each row."""
    codes = codes.astype(np.float64)
    return (codes * groups).sum(axis=1) / (codes * codes).sum(axis=1)


def _packed(codes: np.ndarray, bits: int) -> np.ndarray:
    """Each row as one little-endian stream of bits, in words."""
    if bits == 4:
        stream = codes[:, ::2] | codes[:, 1::2] << 4
    else:
        spread = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
        stream = np.packbits(spread.reshape(len(codes), codes.shape[1] * bits), axis=1, bitorder="little")
    return np.ascontiguousarray(stream).view(np.uint32)
