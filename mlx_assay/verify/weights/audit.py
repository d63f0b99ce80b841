"""Compare every stored weight with the source's, with no forward pass."""

from enum import IntEnum

import numpy as np

from mlx_assay.log import progress
from mlx_assay.quantize.rtn import NotFinite
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.parameters import Parameter, precision


class Match(IntEnum):
    """How far a stored weight is from the source's, in rising order."""

    EXACT = 0
    ROUNDED = 1
    """The very bytes that plain rounding to its width gives, or the nearest floats."""
    NUDGED = 2
    """Nearly those bytes, as another device's rounding or a little distillation gives."""
    RETUNED = 3
    """Rounded in another way, with no more error."""
    CHANGED = 4
    """Further from the source than rounding explains: calibrated, or wrong."""


def audit(pair: ModelPair, weights: dict[str, Parameter]) -> dict[str, Match]:
    matches = {}
    with progress(
        "Comparing the weights with the source's", sum(s.nbytes for s in weights.values())
    ) as advance:
        for name, parameter in weights.items():
            original = pair.original(name)
            assert original is not None
            chunks = (_match(parameter, original, *rows) for rows in parameter.chunks())
            match = max(chunks, default=Match.EXACT)
            # A quantized source's values lie on a grid, where a last bit decides which way a tie is rounded.
            is_tie = match == Match.RETUNED and pair.source.checkpoint.decoded_from
            matches[name] = Match.NUDGED if is_tie else match
            advance(parameter.nbytes)
    return matches


def is_calibrated(weights: dict[str, Parameter], matches: dict[str, Match]) -> bool:
    """Whether so many weights differ from plain rounding that a calibration must have made them."""

    def over(names: list[str], least: Match, share: float) -> bool:
        return sum(matches[name] >= least for name in names) > share * len(names)

    quantized = [name for name, parameter in weights.items() if parameter.width]
    floats = [name for name, parameter in weights.items() if not parameter.width]
    # DWQ trains the scales, which may hardly move, and with them the norms and biases.
    is_distilled = over(quantized, Match.NUDGED, 0.5) and over(floats, Match.CHANGED, 0.2)
    return is_distilled or over(quantized, Match.RETUNED, 0.5)


def _match(parameter: Parameter, original: Parameter, start: int, stop: int) -> Match:
    parts, [rows] = parameter.raw(start, stop), original.raw(start, stop)
    if _same_bytes(parts, [rows]):
        return Match.EXACT
    try:
        plain = parameter.encode(rows)
    except NotFinite:
        return Match.CHANGED
    if parameter.width and _same_bytes(parts, plain):
        return Match.ROUNDED
    got, wanted = parameter.decode(parts), original.decode([rows])
    if np.array_equal(got, wanted):
        return Match.EXACT
    with np.errstate(all="ignore"):
        if not parameter.width:
            # One whole step, since a value may have been rounded twice. float16 has no step below 2^-24.
            step = max(precision(parameter), precision(original)) if parameter.dtype and original.dtype else 0
            close = np.abs(got - wanted) <= step * np.abs(wanted) + 2.0**-24
            return Match.ROUNDED if close.all() else Match.CHANGED
        rounded = parameter.decode(plain)
        error, usual, size = (np.linalg.norm(x, axis=1) for x in (got - wanted, rounded - wanted, wanted))
        # A short row may be lucky in plain rounding, so the error that its steps imply counts too.
        steps = np.linalg.norm(plain[1].astype(np.float32), axis=1) * (parameter.width.mode == "affine")
        implied = np.maximum(usual, steps * (parameter.width.group_size / 12) ** 0.5)
        if not (error <= 1.3 * implied + precision(parameter) * size).all():
            return Match.CHANGED
        nearest = min(float(np.linalg.norm(error)), float(np.linalg.norm(got - rounded)))
        return Match.RETUNED if nearest > 0.3 * np.linalg.norm(usual) else Match.NUDGED


def _same_bytes(ours: list[np.ndarray], theirs: list[np.ndarray]) -> bool:
    return len(ours) == len(theirs) and all(
        a.dtype == b.dtype and a.tobytes() == b.tobytes() for a, b in zip(ours, theirs, strict=True)
    )
