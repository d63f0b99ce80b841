"""Name what happened to a wrong tensor. Each possible cause is tested, and named only if it fits the data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from mlx_assay.quantize.rtn import NotFinite
from mlx_assay.verify.finding import UNEXPLAINED, Finding, failed, module_of
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.parameters import Parameter, as_parameter, precision

Cause = tuple[str, str]
_SAMPLED_ROWS, _SAMPLED_ELEMENTS = 48, 1 << 15


@dataclass(frozen=True)
class Evidence:
    got: np.ndarray
    wanted: np.ndarray
    noise: float
    """The relative error that the tensor's width explains."""

    def fits(self, got: np.ndarray, guess: np.ndarray) -> bool:
        """Whether `guess` is within the noise of `got`, and clearly closer than the source's tensor is."""
        return got.shape == guess.shape and _distance(got, guess) <= self.limit

    @property
    def limit(self) -> float:
        if self.got.shape != self.wanted.shape:
            return self.noise
        step = max(1, self.got.size // (1 << 20))
        return min(self.noise, 0.6 * _distance(self.got.reshape(-1)[::step], self.wanted.reshape(-1)[::step]))


def tensor_fault(
    pair: ModelPair,
    name: str,
    parameter: Parameter,
    symptom: str,
    wanted: Parameter | None = None,
    advice: str = "",
) -> Finding:
    """The cause if one fits, or else the symptom."""
    words = f"{name} {symptom}. {UNEXPLAINED} {advice}".rstrip()
    return tensor_cause(pair, name, parameter, wanted) or failed(module_of(name), "unknown", words)


def tensor_cause(
    pair: ModelPair, name: str, parameter: Parameter, wanted: Parameter | None = None
) -> Finding | None:
    """`wanted` stands for the source's tensor where a calibration has rescaled it."""
    original = wanted or pair.original(name)
    assert original is not None
    with np.errstate(all="ignore"):
        evidence = Evidence(parameter.floats(), original.floats(), _noise(parameter))
        cause = next(_causes(pair, name, parameter, evidence), None)
    return cause and failed(module_of(name), cause[0], f"{name} {cause[1]}.")


def _causes(pair: ModelPair, name: str, parameter: Parameter, evidence: Evidence) -> Iterator[Cause]:
    got, wanted = evidence.got, evidence.wanted
    if not np.isfinite(got).all():
        if parameter.dtype == np.float16 and np.abs(wanted).max() > np.finfo(np.float16).max:
            yield "overflow", "has a float16 overflow: the source passes 65,504. Use --dtype float32"
        yield "nan", "holds NaN" if np.isnan(got).any() else "holds infinity, which becomes NaN"
    if not got.any():
        yield "zeros", "is lost: it holds only zeros"
    if got.ndim > 1 and evidence.fits(got, wanted.swapaxes(-1, -2)):
        yield "transposed", "is transposed"
    if got.ndim == 3 and pair.role(module_of(name)) != "expert":
        orders = list(permutations(range(3)))[1:]
        if any(evidence.fits(got, wanted.transpose(order)) for order in orders):
            yield "transposed", "is transposed"
    yield from _another_tensor(pair, name, evidence)
    if got.shape != wanted.shape:
        return
    if got.ndim == 4 and evidence.fits(got, wanted.swapaxes(1, 2)):
        yield "transposed", "has its kernel's height and width transposed"
    if got.ndim == 4 and evidence.fits(got, np.moveaxis(wanted, -1, 1).reshape(got.shape)):
        yield "transposed", "was reshaped to channels last, and should have been transposed"
    if got.ndim > 1 and evidence.fits(got, wanted.swapaxes(-1, -2).reshape(got.shape)):
        yield "transposed", "holds its values in transposed order"
    offset, factor = float((got - wanted).mean()), float(np.vdot(got, wanted) / np.vdot(wanted, wanted))
    if got.ndim == 1 and np.abs(got - wanted - offset).max() <= min(
        evidence.noise * np.abs(got).max(), abs(offset) / 4
    ):
        what = "a norm offset" if "norm" in name or ".ln" in name else "an offset"
        yield "offset", f"has {what} of {offset:+.2g} from the source's"
    if evidence.fits(got, factor * wanted):
        yield "scaled", f"is the source's scaled by {factor:.3g}"
    if got.ndim > 1 and (lost := np.flatnonzero(_filled(wanted) & ~_filled(got))).size:
        what = "expert" if got.ndim == 3 else "row"
        yield "zeros", f"has lost {what} {lost[0]}, which holds only zeros ({lost.size} in all)"
    if parameter.width:
        yield from _wrong_scales(parameter, evidence)
    if got.ndim == 1 and (got == got[0]).all():
        yield "constant", f"is lost: every value is {got[0]:g}"
    if (
        got.ndim == 1
        and evidence.fits(np.sort(got), np.sort(wanted))
        and _distance(np.sort(got), np.sort(wanted)) <= precision(parameter)
    ):
        yield "permuted", "has its values permuted"
    if got.ndim == 3:
        yield from _wrong_experts(evidence)
    if got.ndim == 2 and "position" in name:
        for step in (1, 2):
            if evidence.fits(got[step:], wanted[:-step]) or evidence.fits(got[:-step], wanted[step:]):
                yield "shifted", f"has its positions shifted by {step}"
    if got.ndim == 2:
        yield from _permuted(evidence, is_router=pair.role(module_of(name)) == "router")
    if got.ndim in (1, 2, 3):
        yield from _wrong_part(evidence)


def _wrong_part(evidence: Evidence) -> Iterator[Cause]:
    """One expert, row, column or value that is scaled or shifted. The part with the most error is tested."""
    got, wanted = evidence.got, evidence.wanted
    names = {1: ["value"], 2: ["row", "column"], 3: ["expert"]}[got.ndim]
    for axis, part in enumerate(names):
        ours, theirs = (np.moveaxis(each, axis, 0).reshape(got.shape[axis], -1) for each in (got, wanted))
        errors = np.array([_distance(a, b) for a, b in zip(theirs, ours, strict=True)])
        wrong = np.flatnonzero((errors > evidence.noise / 1.5) & _filled(theirs))
        if not 0 < wrong.size <= len(errors) / 2:
            continue
        index = int(wrong[errors[wrong].argmax()])
        one = replace(evidence, got=ours[index], wanted=theirs[index])
        others = f" ({wrong.size} {part}s differ)" if wrong.size > 1 else ""
        if np.abs(one.got).max() <= 1e-6:
            yield "zeros", f"has lost {part} {index}, which holds only zeros{others}"
        # Any one value is some multiple of another.
        if got.ndim == 1:
            return
        factor = float(np.vdot(one.got, one.wanted) / np.vdot(one.wanted, one.wanted))
        if one.fits(one.got, factor * one.wanted):
            yield "scaled", f"has {part} {index} scaled by {factor:.3g}{others}"
        offset = float((one.got - one.wanted).mean())
        if one.fits(one.got - offset, one.wanted):
            yield "offset", f"has an offset of {offset:+.2g} in {part} {index}{others}"
    if got.ndim == 3:
        expert = int(np.argmax([_distance(*pair) for pair in zip(wanted, got, strict=True)]))
        for kind, words in _wrong_part(replace(evidence, got=got[expert], wanted=wanted[expert])):
            yield kind, f"{words}, in expert {expert}"


def _another_tensor(pair: ModelPair, name: str, evidence: Evidence) -> Iterator[Cause]:
    sample = evidence.got.reshape(-1)[:_SAMPLED_ELEMENTS]
    distances = {
        other: _distance(sample, tensor.read_flat(0, sample.size).astype(np.float32))
        for other, tensor in pair.source.weights.items()
        if other != name and tensor.shape == evidence.got.shape
    }
    other = min(distances, key=distances.__getitem__, default=None)
    if other and evidence.fits(evidence.got, as_parameter(pair.source.weights[other]).floats()):
        if other == pair.embedding and pair.role(module_of(name)) == "head":
            yield "head", "holds the embedding, as a tied head would, so the source's own head is lost"
        yield "swapped", f"is swapped: it holds the source's {other}"


def _wrong_scales(parameter: Parameter, evidence: Evidence) -> Iterator[Cause]:
    start, stop = next(parameter.chunks())
    rows = evidence.wanted.reshape(-1, parameter.shape[-1])[start:stop]
    try:
        plain, parts = parameter.encode(rows), parameter.raw(start, stop)
    except NotFinite:
        return
    wrong = [
        kind for kind, a, b in zip(("scales", "biases"), parts[1:], plain[1:], strict=False) if (a != b).any()
    ]
    if wrong and np.array_equal(parts[0], plain[0]):
        swapped = len(parts) == 3 and np.array_equal(parts[1], plain[2])
        problem = "scales and biases are swapped" if swapped else f"{' and '.join(wrong)} are not"
        yield "metadata", f"has wrong quantization metadata: its codes are right, but its {problem}"


def _wrong_experts(evidence: Evidence) -> Iterator[Cause]:
    got, wanted = evidence.got, evidence.wanted
    worst = int(np.argmax([_distance(*pair) for pair in zip(got, wanted, strict=True)]))
    one = replace(evidence, got=got[worst], wanted=wanted[worst])
    for other, expert in enumerate(wanted):
        if one.fits(one.got, expert):
            yield "experts", f"has misordered experts: expert {worst} holds the source's expert {other}"
    if one.fits(one.got, one.wanted.T.reshape(one.got.shape)):
        yield "transposed", f"has expert {worst} transposed"
    yield from _permuted(one, is_router=False)


def _permuted(evidence: Evidence, *, is_router: bool) -> Iterator[Cause]:
    for axis, got, wanted in (
        ("rows", evidence.got, evidence.wanted),
        ("columns", evidence.got.T, evidence.wanted.T),
    ):
        errors = np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(got, axis=1)
        moved = np.flatnonzero(errors > evidence.noise)
        if not moved.size:
            continue
        moved = moved[:: math.ceil(moved.size / _SAMPLED_ROWS)]
        origins = (2 * got[moved] @ wanted.T - np.einsum("ij,ij->i", wanted, wanted)).argmax(1)
        found = replace(evidence, got=got[moved], wanted=wanted[moved])
        if len(set(origins)) < len(origins) or not found.fits(got[moved], wanted[origins]):
            continue
        if is_router and axis == "rows":
            yield "experts", "has its rows permuted, so that its experts are misordered"
        if axis == "rows" and (np.abs(origins - moved) == len(got) / 2).all():
            yield "permuted", "has its rows permuted: its two fused halves are swapped"
        yield "permuted", f"has its {axis} permuted: number {moved[0]} holds the source's {origins[0]}"


def _filled(values: np.ndarray) -> np.ndarray:
    """For each row or expert. Quantized zeros decode to at most 1e-7."""
    flat = values.reshape(len(values), -1)
    return np.maximum(flat.max(1), -flat.min(1)) > 1e-6


def _noise(parameter: Parameter) -> float:
    """Twice what rounding normal values to this width costs."""
    if not parameter.width:
        return 2 * max(precision(parameter), 2.0**-10)
    bits = 5 if parameter.width.mode == "mxfp8" else parameter.width.bits
    return min(0.65, 3.5 / 2**bits + precision(parameter))


def _distance(got: np.ndarray, guess: np.ndarray) -> float:
    distance = float(np.linalg.norm(got - guess) / np.linalg.norm(got))
    return distance if math.isfinite(distance) else math.inf
