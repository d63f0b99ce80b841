"""Bound a calibrated weight by what its width explains: as a whole, and in every row, column and group.

GPTQ (Frantar et al. 2022) moves rounding error between weights, AWQ (Lin et al. 2023) clips a group's
largest, and DWQ trains the scales. Each adds noise of about the size that rounding does, and none adds a
gain or an offset. So errors are measured in units of rounding's noise, and each part of a weight is tested
for the size of its error, for its mean, and for the gain that regression on the source's weight finds in it.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mlx_assay.verify.harness.parameters import Parameter, precision


class Limits(NamedTuple):
    error: float
    """The root mean square. A matrix's is in units of rounding's noise, and a part's in its matrix's."""
    offset: float
    gain: float
    """The offset and the gain may also have `_STANDARD_ERRORS` of their own estimates."""


# The errors leave room above what ours and mlx-lm's methods give on SmolLM2-135M, which has outlier channels.
_LIMITS = {
    "matrix": Limits(3.5, 0.25, 0.04),
    "row": Limits(4.0, 1.0, 0.06),
    "column": Limits(8.0, 1.5, 0.1),
    "group": Limits(8.0, 3.0, 0.1),
}
_STANDARD_ERRORS = 6.0
# A few rows and columns take the error of many others, or cancel the drift of a massive activation.
_RARE_SHARE, _RARE_FACTOR = 1 / 300, 4.0
# An embedding's rows are alike, and so are their errors. A column has fewer independent ones than rows.
_MOST_DRAWS = 100
# Routing that changes leaves more drift to make up for than the noise of 8 bits.
_MOST_STEPS = 63
# AWQ clips a group to no less than this share of its largest weight.
_DEEPEST_CLIP = 0.5
# How far DWQ may move a float: by a share of its size, and by a few hundred steps of Adam.
_TRAINED_SHARE, _TRAINED_STEP = 0.05, 0.005
_SLAB_ELEMENTS = 1 << 19


class Excess(NamedTuple):
    ratio: float
    """What was measured, over its limit. Up to 1 passes."""
    part: str
    """Such as `row 3 of expert 7`. Empty for the whole tensor."""
    measure: str


def slabs(parameter: Parameter, expert: int) -> Iterator[tuple[int, int]]:
    """Ranges of one expert's rows, of about equal size. A plain matrix is expert 0."""
    rows, columns = parameter.shape[-2:]
    ends = np.linspace(0, rows, min(rows, math.ceil(rows * columns / _SLAB_ELEMENTS)) + 1).astype(int)
    return pairwise((ends + expert * rows).tolist())


def floats(parameter: Parameter, start: int, stop: int) -> np.ndarray:
    return parameter.decode(parameter.raw(start, stop))


def quantized_excesses(parameter: Parameter, wanted: Parameter, narrowest: int) -> Iterator[Excess]:
    """The worst part of each kind, by each measure. `narrowest` is the fewest bits of any weight."""
    for expert in range(math.prod(parameter.shape[:-2])):
        owner = f"expert {expert}" if len(parameter.shape) > 2 else ""
        with np.errstate(all="ignore"):
            found = list(_judged(_summed(parameter, wanted, expert, narrowest)))
        for ratio, part, measure in found:
            place = " of ".join(filter(None, (part, owner)))
            yield Excess(math.inf if math.isnan(ratio) else ratio, place, measure)


class _Sums(NamedTuple):
    """Of error, error², error × weight and weight², all in units of the noise."""

    groups: np.ndarray
    """`[4, rows, groups]`"""
    columns: np.ndarray
    """`[4, columns]`"""
    damping: np.ndarray
    """What each row was divided by, so that a noisy row is not held against its columns and groups."""


def _summed(parameter: Parameter, wanted: Parameter, expert: int, narrowest: int) -> _Sums:
    assert parameter.width
    rows, columns = parameter.shape[-2:]
    groups = np.empty((4, rows, columns // parameter.width.group_size), np.float32)
    sums = _Sums(groups, np.zeros((4, columns)), np.ones(rows, np.float32))
    for start, stop in slabs(parameter, expert):
        error, weight = _whitened(
            parameter, floats(parameter, start, stop), floats(wanted, start, stop), narrowest
        )
        here = slice(start - expert * rows, stop - expert * rows)
        if (noisy := np.flatnonzero(np.einsum("rgi,rgi->r", error, error) > 4 * columns)).size:
            damping = np.maximum(1, np.median(np.abs(error[noisy]), axis=(1, 2), keepdims=True))
            error[noisy] /= damping
            weight[noisy] /= damping
            sums.damping[here][noisy] = damping.reshape(-1)
        for index, factors in enumerate(([error], [error, error], [error, weight], [weight, weight])):
            axes = ",".join(["rgi"] * len(factors))
            sums.groups[index, here] = np.einsum(f"{axes}->rg", *factors)
            sums.columns[index] += np.einsum(f"{axes}->gi", *factors).reshape(-1)
    return sums


def _judged(sums: _Sums) -> Iterator[Excess]:
    (_, rows, groups), columns = sums.groups.shape, sums.columns.shape[1]
    by_row = sums.groups.sum(2, dtype=np.float64) * sums.damping ** np.array([[1], [2], [2], [2]])
    # Damage to less than half of the rows does not raise this, and damage to more meets the matrix's limit.
    level = float(np.clip(np.sqrt(np.median(by_row[1]) / columns), 1, _LIMITS["matrix"].error))
    parts = {
        "matrix": (by_row.sum(1, keepdims=True), rows * columns),
        "row": (by_row, columns),
        "column": (sums.columns, rows),
        "group": (sums.groups.reshape(4, -1), columns // groups),
    }
    leeway = {"matrix": np.ones(1), "row": _leeway(by_row[1]), "column": _leeway(sums.columns[1])}
    leeway["group"] = leeway["row"].repeat(groups)
    for part, ((total, errors, products, weights), count) in parts.items():
        limits, weights = _LIMITS[part], np.maximum(weights, 1e-20)
        error = np.sqrt(errors / count) / (limits.error * (1 if part == "matrix" else level))
        error /= leeway[part]
        spread = np.sqrt(np.maximum(errors / count - (total / count) ** 2, level**2))
        offset = np.abs(total / count) / (
            limits.offset * level + _STANDARD_ERRORS * spread / math.sqrt(count)
        )
        # Weights of less than a step round to zero, and a fitted grid shrinks the rest by the noise's share.
        shrinkage = 1.5 / (1 + weights / count)
        if part in ("matrix", "row"):
            shrinkage = np.where(products < 0, shrinkage, shrinkage / 3)
        rest = np.sqrt(np.maximum((errors - products**2 / weights) / count, level**2))
        draws = min(count, _MOST_DRAWS) if part == "column" else count
        doubt = _STANDARD_ERRORS * rest / np.sqrt(weights * draws / count)
        gain = np.abs(products / weights) / (limits.gain + shrinkage + doubt)
        for measure, ratios in (("error", error), ("offset", offset), ("gain", gain)):
            index = int(ratios.argmax())
            names = {"matrix": "", "group": f"group {index % groups} of row {index // groups}"}
            yield Excess(float(ratios[index]), names.get(part, f"{part} {index}"), measure)


def _leeway(errors: np.ndarray) -> np.ndarray:
    factors = np.ones(len(errors))
    factors[np.argsort(-errors)[: int(len(errors) * _RARE_SHARE)]] = _RARE_FACTOR
    return factors


def _whitened(
    parameter: Parameter, got: np.ndarray, wanted: np.ndarray, narrowest: int
) -> tuple[np.ndarray, np.ndarray]:
    """The error and the source's weight, each `[rows, groups, group size]` and over rounding's noise.

    The noise comes from the source alone, so that damage cannot widen its own bound.
    """
    assert parameter.width
    width, shape = parameter.width, (len(got), -1, parameter.width.group_size)
    got, wanted = got.reshape(shape), wanted.reshape(shape)
    low, high = wanted.min(-1), wanted.max(-1)
    size = np.maximum(-low, high)
    if width.mode == "affine":
        # A wide weight may also make up for the error of the narrow ones before it.
        steps = min(2**width.bits - 1, 2 * (2**narrowest - 1), _MOST_STEPS)
        variance = ((high - low) / steps) ** 2 / 12 + (precision(parameter) * size / 2) ** 2
    else:
        usual = parameter.decode(parameter.encode(wanted.reshape(len(got), -1))).reshape(shape) - wanted
        variance = np.maximum(np.square(usual).mean(-1), (size / (20 if width.bits == 4 else 80)) ** 2)
    # Error is fed from group to group and from row to row, so small ones take a share of their neighbours'.
    variance = np.maximum(variance, variance.mean(1, keepdims=True) / 2)
    variance = np.maximum(variance, max(np.median(variance) / 2, 1e-12))
    reach = np.maximum(np.abs(got).max(-1), _DEEPEST_CLIP * size)[..., None]
    # Clipping is the same on both sides, so the folder's largest weight shows how deep it went.
    target = np.clip(wanted, -reach, reach)
    unit = (variance**-0.5)[..., None]
    got -= target
    got *= unit
    target *= unit
    return got, target


def float_excess(parameter: Parameter, wanted: Parameter, doubt: float, *, trained: bool) -> Excess:
    """Every value is bounded. `doubt` is the relative error of any scales that were fitted to `wanted`."""
    share = 2 * max(precision(parameter), 2.0**-14) + doubt + _TRAINED_SHARE * trained
    worst, step = Excess(0.0, "", "error"), _TRAINED_STEP * trained + 2.0**-23
    for start, stop in parameter.chunks():
        values = floats(wanted, start, stop)
        with np.errstate(all="ignore"):
            errors = np.abs(floats(parameter, start, stop) - values)
            each = np.nan_to_num(errors / (share * np.abs(values) + step), nan=np.inf)
            # Training takes few of a row's values as far as it could.
            rows = np.linalg.norm(errors, axis=1) / np.linalg.norm(share * np.abs(values) + step / 3, axis=1)
        row, column = np.unravel_index(each.argmax(), each.shape)
        is_vector = len(parameter.shape) < 2
        part = f"value {column}" if is_vector else f"a weight in row {start + row}"
        worst = max(worst, Excess(float(each.max()), part, "error"))
        worst = max(
            worst, Excess(float(rows.max()), "" if is_vector else f"row {start + rows.argmax()}", "error")
        )
    return worst
