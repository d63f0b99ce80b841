"""Compare every stored weight with plain rounding of the source's, with no forward pass."""

from enum import IntEnum

import numpy as np

from mlx_assay.convert.write.qat import is_grid_kept
from mlx_assay.log import progress
from mlx_assay.quantize.rtn import NotFinite
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.parameters import Parameter, precision

_BFLOAT16_STEP, _FLOAT16_LEAST = 2.0**-7, 2.0**-24
# Ties are rare, so they move the scales of few groups.
_MOST_TIES = 0.25


class Match(IntEnum):
    """How far a stored weight is from the source's, in rising order."""

    EXACT = 0
    ROUNDED = 1
    """The very bytes that plain rounding to its width or dtype gives, or keeping a trained grid."""
    NUDGED = 2
    """Plain rounding but for its last bits, as another device or a second rounding gives."""
    RETUNED = 3
    """As near as that, but with more of its scales moved than ties explain."""
    CHANGED = 4
    """Not plain rounding: calibrated, or wrong."""


def audit(pair: ModelPair, weights: dict[str, Parameter]) -> dict[str, Match]:
    is_decoded = pair.source.checkpoint.decoded_from is not None
    matches = dict.fromkeys(weights, Match.EXACT)
    total = sum(parameter.nbytes for parameter in weights.values())
    with progress("Comparing the weights with the source's", total) as advance, np.errstate(all="ignore"):
        for name, parameter in weights.items():
            original = pair.original(name)
            assert original is not None
            for rows in parameter.chunks():
                if matches[name] < Match.CHANGED:
                    matches[name] = max(matches[name], _match(parameter, original, *rows, is_decoded))
            advance(parameter.nbytes)
    return matches


def is_calibrated(pair: ModelPair, weights: dict[str, Parameter], matches: dict[str, Match]) -> bool:
    """Whether so many weights differ from plain rounding that a calibration must have made them."""

    def over(names: list[str], least: Match, share: float) -> bool:
        return sum(matches[name] >= least for name in names) > share * len(names)

    # Calibration on text does not reach a vision tower.
    names = [name for name in weights if pair.role(name) not in ("tower", "projector")]
    quantized = [name for name in names if weights[name].width]
    floats = [name for name in names if not weights[name].width]
    # DWQ trains the scales, which may hardly move, and with them the norms and biases.
    is_distilled = over(quantized, Match.NUDGED, 0.5) and over(floats, Match.CHANGED, 0.2)
    return is_distilled or over(quantized, Match.RETUNED, 0.5)


def _match(parameter: Parameter, original: Parameter, start: int, stop: int, is_decoded: bool) -> Match:
    parts, [rows] = parameter.raw(start, stop), original.raw(start, stop)
    if _same_bytes(parts, [rows]):
        return Match.EXACT
    try:
        plain = parameter.encode(rows)
    except NotFinite:
        return Match.CHANGED
    if parameter.width and (_same_bytes(parts, plain) or is_grid_kept(parts, rows, parameter.width)):
        return Match.ROUNDED
    got, wanted = parameter.decode(parts), original.decode([rows])
    if np.array_equal(got, wanted):
        return Match.EXACT
    if not (original.dtype and np.isfinite(got).all()):
        return Match.CHANGED
    if _same_bytes(parts, plain):
        return Match.ROUNDED
    # A converter decodes a quantized source in 16 bits, where we have float32.
    last_bit = max(precision(parameter), _BFLOAT16_STEP if is_decoded else precision(original))
    if not parameter.width:
        size = 3 * np.abs(wanted).max(1, keepdims=True) if is_decoded and len(parameter.shape) > 1 else wanted
        close = np.abs(got - wanted) <= last_bit * np.abs(size) + _FLOAT16_LEAST
        return Match.NUDGED if close.all() else Match.CHANGED
    shape = (len(rows), -1, parameter.width.group_size)
    is_tie = _affine_ties if parameter.width.mode == "affine" else _float_ties
    moved = (parts[1] != plain[1]) | (parts[-1] != plain[-1])
    differs = moved | (got != parameter.decode(plain)).reshape(shape).any(-1)
    got, wanted = got.reshape(shape), wanted.reshape(shape)
    if not (~differs | is_tie(parameter, parts, plain, got, wanted, last_bit)).all():
        return Match.CHANGED
    # A quantized source's values lie on a grid, so that ties are the rule.
    return Match.RETUNED if moved.mean() > _MOST_TIES and not is_decoded else Match.NUDGED


def _affine_ties(
    parameter: Parameter,
    parts: list[np.ndarray],
    plain: list[np.ndarray],
    got: np.ndarray,
    wanted: np.ndarray,
    last_bit: float,
) -> np.ndarray:
    """For each group of `[rows, groups, group size]`, whether a last bit explains how it was rounded.

    MLX anchors a group's grid at its largest weight, and gives each weight the nearest code.
    """
    assert parameter.width
    top = 2**parameter.width.bits - 1
    scale, bias, plain_bias = (part.astype(np.float32) for part in (*parts[1:], plain[2]))
    low, high = wanted.min(-1), wanted.max(-1)
    slack = 3 * last_bit * np.maximum(-low, high) + 2 * top * _FLOAT16_LEAST
    error = np.abs(got - wanted).max(-1)
    ends = np.sort([bias, bias + top * scale], axis=0)[..., None]
    is_nearest = np.abs(got - np.clip(wanted, *ends)).max(-1) <= np.abs(scale) / 2 + slack
    is_anchored = np.abs(np.abs(bias) - np.abs(plain_bias)) <= slack
    # A source's own codes, such as GPTQ's, keep their own grid.
    return (error <= slack) | (is_nearest & is_anchored & (error <= (high - low) / top + slack))


def _float_ties(
    parameter: Parameter,
    parts: list[np.ndarray],
    plain: list[np.ndarray],
    got: np.ndarray,
    wanted: np.ndarray,
    last_bit: float,
) -> np.ndarray:
    """The same for mxfp4, mxfp8 and nvfp4, whose scales are bytes in the order of their values."""
    rows, size = wanted.reshape(len(wanted), -1), np.abs(wanted).max(-1, keepdims=True)
    least, most = (parameter.encode(rows * np.float32(1 + side * last_bit))[1] for side in (-3, 3))
    usual = np.abs(parameter.decode(plain).reshape(wanted.shape) - wanted) + 6 * last_bit * size
    # The next smaller scale cuts a group's largest weight by up to a half.
    allowed = np.where((parts[1] == plain[1])[..., None], usual, np.maximum(usual, size / 2))
    return (least <= parts[1]) & (parts[1] <= most) & (np.abs(got - wanted) <= allowed).all(-1)


def _same_bytes(ours: list[np.ndarray], theirs: list[np.ndarray]) -> bool:
    return len(ours) == len(theirs) and all(
        a.dtype == b.dtype and a.tobytes() == b.tobytes() for a, b in zip(ours, theirs, strict=True)
    )
