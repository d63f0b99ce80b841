"""Tell a calibrated weight from a wrong one.

AWQ (Lin et al. 2023) folds channel scales into a matrix, GPTQ (Frantar et al. 2022) moves rounding error
between its columns, and DWQ trains its scales. Their weights differ from the source's on purpose. So a block
with changed weights is judged by its output, against the error that plain rounding to the same widths causes.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_assay.log import progress
from mlx_assay.metrics import typical_error
from mlx_assay.quantize.rtn import NotFinite
from mlx_assay.reference.cache import Arrays
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.diagnose.tensors import tensor_cause
from mlx_assay.verify.finding import UNEXPLAINED, Finding, failed, module_of
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.parameters import Parameter, precision
from mlx_assay.verify.harness.streamed import Call, Outputs, Read, StreamedModel, first_array, tapped
from mlx_assay.verify.harness.tolerance import output_error
from mlx_assay.verify.weights.audit import Match, is_calibrated

_UNRELATED_COSINE = 0.35
# GPTQ adds error to a weight in order to take it from the outputs.
_MOST_NOISE = 3

# How many times plain rounding's error is allowed. Calibration may trade one block's error for another's.
_CALIBRATED_RATIO, _STRICT_RATIO = 2.0, 1.3
# What a calibration may do to a tensor, if its neighbours undo it.
_REVERSIBLE = ("scaled", "permuted", "offset", "constant")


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


def plainly_rounded(parameter: Parameter, original: Parameter, *, rescale: bool) -> np.ndarray:
    """The source's weight with the error that plain rounding adds, under the folder's channel scales."""
    wanted = original.floats()
    scales = _channel_scales(parameter.floats(), wanted) if rescale and parameter.width else None
    return _rounded(parameter, wanted) if scales is None else _rounded(parameter, wanted * scales) / scales


def denoised(parameter: Parameter, original: Parameter) -> np.ndarray:
    """The folder's weight without what looks like rounding noise. If it has more than that, it is kept."""
    got, wanted = parameter.floats(), original.floats()
    if not parameter.width or (scales := _channel_scales(got, wanted)) is None:
        return got
    clean = wanted * scales
    is_noise = np.linalg.norm(got - clean) <= _MOST_NOISE * np.linalg.norm(_rounded(parameter, clean) - clean)
    return clean if is_noise else got


def _channel_scales(got: np.ndarray, wanted: np.ndarray) -> np.ndarray | None:
    fitted = fit_scales(got, wanted)
    return fitted.rows * fitted.columns if fitted.unrelated.mean() < 0.1 else None


def _rounded(parameter: Parameter, values: np.ndarray) -> np.ndarray:
    rows = values.reshape(-1, *(parameter.shape[-1:] or (1,)))
    result = np.empty(rows.shape, np.float32)
    try:
        for start, stop in parameter.chunks():
            parameter.decode(parameter.encode(rows[start:stop]), result[start:stop])
    except NotFinite:
        return values
    return result.reshape(parameter.shape)


def _positive(scales: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(scales) & (scales > 1e-4), scales, np.float32(1))


class ChangedWeights:
    """Tests the blocks that hold a changed weight, each fed the input that the source gives it."""

    def __init__(self, pair: ModelPair, weights: dict[str, Parameter], matches: dict[str, Match]) -> None:
        self._pair, self._weights = pair, weights
        self._calibrated = is_calibrated(weights, matches)
        self._changed = [name for name in weights if matches[name] == Match.CHANGED]
        self._twin = pair.twin()
        self._layout = self._twin.layout
        blocks = {self._layout.block_of(name) for name in self._changed}
        self._from_folder: dict[str, list[str]] = defaultdict(list)
        """By block, the weights that are taken from the folder. The key for all the others is empty."""
        for name in weights:
            if (block := self._layout.block_of(name)) in blocks and (
                self._calibrated or name in self._changed
            ):
                self._from_folder[block].append(name)
        self._called: dict[str, None] = {}
        self._unrelated: dict[str, np.ndarray] = {}

    def first_fault(self, probes: list[Probe]) -> Finding | None:
        faults: dict[str, Finding | None] = {}
        with progress("Testing the weights that differ from the source's", len(probes)) as advance:
            for probe in probes[::-1]:  # An image comes last, and reaches the most blocks.
                self._try_blocks(probe, faults, advance)
        # What no probe reaches, such as the last layer of Phi-3-Vision's tower, has only its values to show.
        for block in self._from_folder:
            if block and block not in faults and not any(faults.values()):
                faults[block] = self._judge(block, lambda _: 0.0)
        inside = next((fault for fault in faults.values() if fault), None)
        outside = self._try_outside(probes[-1]) if "" in self._from_folder else None
        comes_first = outside and self._pair.role(outside.place) in ("embedding", "tower", "projector")
        fault = outside if comes_first or not inside else inside
        return None if fault and self._is_another_basis(probes[-1]) else fault

    def _try_blocks(
        self, probe: Probe, faults: dict[str, Finding | None], advance: Callable[[float], None]
    ) -> None:
        if any(faults.values()) or self._from_folder.keys() <= {"", *faults}:
            return
        with tempfile.TemporaryDirectory(prefix="mlx-assay-") as folder:
            drifted = Arrays(Path(folder))

            def keeping(call: Call) -> Any:
                if call.path in self._from_folder:
                    drifted[call.path] = np.asarray(call.input)
                return call.run()

            def trying(call: Call) -> Any:
                if call.path in self._from_folder and call.path not in faults and not any(faults.values()):
                    faults[call.path] = self._try_block(call, drifted)
                return call.run()

            if self._calibrated:
                runner = self._pair.runner(self._stored)
                runner.run([lambda: runner.forward(probe, keeping)])
            self._twin.run([lambda: self._twin.forward(probe, trying)], advance)

    def _try_block(self, call: Call, drifted: Arrays) -> Finding | None:
        names, right = self._from_folder[call.path], self._observe(call)
        calls = [call, call.fed(drifted[call.path])] if call.path in drifted else [call]

        def errors(read: Read) -> list[np.ndarray]:
            with self._twin.holding(names, read):
                seen = [self._observe(each) for each in calls]
            return [
                np.array([typical_error(outputs[path], right[path]) for path in right]) for outputs in seen
            ]

        usual = errors(self._plain)

        def ratio(reverted: str | None) -> float:
            allowance = np.nan_to_num(usual[0], posinf=0) + self._floor(names)
            got = errors(self._except(reverted, self._stored))
            found = float((got[0] / allowance).max())
            if found <= _STRICT_RATIO or not self._calibrated:
                return found
            # A block may be far from the source's on purpose, to cancel the error that reaches it.
            if got[-1][-1] <= usual[-1][-1] and (got[-1] <= 1.1 * usual[-1]).all():
                return 1.0
            # Noise that was shaped for other text may cost more on ours. That is a loss, and not a fault.
            return min(found, float((errors(self._except(reverted, self._denoised))[0] / allowance).max()))

        return self._judge(call.path, ratio)

    def _observe(self, call: Call) -> dict[str, np.ndarray]:
        """What the block's attention, its MLP and last the block itself add to the residual stream."""
        seen, given = {}, call.input
        assert given is not None

        def noting(inner: Call) -> Any:
            output = inner.run()
            self._called[inner.path] = None
            result, module = first_array(output), self._twin.modules[inner.path]
            is_branch = inner.path.rpartition(".")[0] == call.path and "weight" not in module
            if is_branch and result is not None and result.shape == given.shape:
                seen[inner.path] = np.asarray(result)
            return output

        with tapped(noting):
            result = first_array(call.run())
        assert result is not None
        return seen | {call.path: np.asarray(result - given if result.shape == given.shape else result)}

    def _try_outside(self, probe: Probe) -> Finding | None:
        names, right = self._from_folder[""], self._outputs(probe, self._pair.read_original)

        def error(read: Read, rest: Read = self._pair.read_original) -> float:
            return output_error(
                self._outputs(probe, lambda name: (read if name in names else rest)(name)), right
            )

        allowance = error(self._plain) + self._floor(names)

        def ratio(reverted: str | None) -> float:
            read = self._except(reverted, self._stored)
            found = error(read) / allowance
            if found <= _STRICT_RATIO or not self._calibrated:
                return found
            if error(read, self._stored) <= error(self._plain, self._stored):
                return 1.0
            return min(found, error(self._except(reverted, self._denoised)) / allowance)

        return self._judge("", ratio)

    def _judge(self, block: str, ratio: Callable[[str | None], float]) -> Finding | None:
        """`ratio(name)` is the block's error divided by plain rounding's, with that weight restored."""
        order = {path: index for index, path in enumerate(self._called)}
        changed = [name for name in self._from_folder[block] if name in self._changed]
        changed.sort(key=lambda name: order.get(module_of(name), len(order)))
        unrelated = [name for name in changed if self._unrelated_rows(name).mean() > 0.1]
        patchy = [name for name in changed if self._is_patchy(name)]
        # Outside a calibration, a change is sound only if another one undoes it.
        alone = not self._calibrated and len(changed) < 2
        allowed = _CALIBRATED_RATIO if self._calibrated and not unrelated else _STRICT_RATIO
        if not (alone or patchy) and ratio(None) <= allowed:
            return None
        causes = {}
        for name in dict.fromkeys([*patchy, *unrelated, *changed]):
            causes[name] = cause = tensor_cause(self._pair, name, self._weights[name])
            if cause and (cause.kind not in _REVERSIBLE or not self._calibrated or name in unrelated):
                return cause
        suspects = patchy or unrelated or changed
        name = suspects[0] if len(suspects) == 1 else min(suspects, key=ratio)
        # Where scales were moved on purpose, one that differs from the source's proves nothing by itself.
        if self._calibrated and not (patchy or unrelated) and len(suspects) > 1 and ratio(name) > allowed:
            words = f"Its weights differ from the source's, and no longer compute the same. {UNEXPLAINED}"
            return failed(block or module_of(name), "unknown", words)
        return causes[name] or failed(
            module_of(name),
            "unknown",
            f"{name} differs from the source's by more than rounding. {UNEXPLAINED}",
        )

    def _unrelated_rows(self, name: str) -> np.ndarray:
        if name not in self._unrelated:
            got = self._weights[name].floats()
            if got.ndim in (2, 3):
                self._unrelated[name] = fit_scales(got, np.asarray(self._pair.read_original(name))).unrelated
            else:
                self._unrelated[name] = ~np.isfinite(got).all()[None]
        return self._unrelated[name]

    def _is_patchy(self, name: str) -> bool:
        """Whether some experts or tokens have nothing of the source's, which no probe need reach."""
        unrelated = self._unrelated_rows(name)
        if unrelated.ndim == 2:
            unrelated = unrelated.mean(1) > 0.5
        elif self._pair.role(module_of(name)) not in ("embedding", "head"):
            return False
        return bool(unrelated.any() and not unrelated.all())

    def _is_another_basis(self, probe: Probe) -> bool:
        """A rotated residual stream changes nearly every matrix, and can be judged only at the output."""
        quantized = [name for name in self._changed if self._weights[name].width]
        sample = quantized[:: max(1, len(quantized) // 8)]
        if (
            not self._calibrated
            or not all(self._unrelated_rows(name).mean() > 0.5 for name in sample)
            or not sample
        ):
            return False
        right = self._outputs(probe, self._pair.read_original)
        got, usual = (output_error(self._outputs(probe, read), right) for read in (self._stored, self._plain))
        return got <= 1.15 * usual and got < 0.7

    def _outputs(self, probe: Probe, read: Read) -> Outputs:
        runner: StreamedModel = self._pair.runner(read)
        return runner.run([lambda: runner.forward(probe)])[0]

    def _floor(self, names: list[str]) -> float:
        """A rescaled float is rounded again, although the source's own may fit its dtype exactly."""
        return max(1e-5, *(precision(self._weights[name]) for name in names if name in self._changed))

    def _stored(self, name: str) -> mx.array:
        return self._weights[name].array()

    def _plain(self, name: str) -> mx.array:
        original = self._pair.original(name)
        assert original is not None
        return mx.array(plainly_rounded(self._weights[name], original, rescale=name in self._changed))

    def _denoised(self, name: str) -> mx.array:
        original = self._pair.original(name)
        assert original is not None
        return mx.array(denoised(self._weights[name], original))

    def _except(self, reverted: str | None, read: Read) -> Read:
        return lambda name: (self._plain if name == reverted else read)(name)
