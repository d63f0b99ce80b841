"""Measure the channel scales that a folder has on a block's links, and apply them to the source's weights.

One set of scales serves a link's writer and all of its readers. So whatever is measured, the rescaled source
computes what the source does, and a scale that some reader or expert does not undo shows as its error.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.parameters import Parameter, as_parameter, precision
from mlx_assay.verify.weights.bounds import floats, slabs
from mlx_assay.verify.weights.links import Link

_FLOAT32 = np.dtype("float32")
# Clipping shrinks all of a matrix's channels by about this much.
_COMMON_GAIN = 0.05
# Six standard errors, squared.
_CERTAIN = 36


class Gains(NamedTuple):
    """`[experts, channels]`. A channel that could not be measured has an infinite variance."""

    logs: np.ndarray
    variances: np.ndarray


class Rescaling:
    def __init__(
        self, pair: ModelPair, weights: dict[str, Parameter], block: str, links: Sequence[Link]
    ) -> None:
        self._pair, self._weights, self._block = pair, weights, block
        self._rows: dict[str, np.ndarray] = {}
        self._columns: dict[str, np.ndarray] = {}
        self._offsets: dict[str, float] = {}
        self._fused = {self._name(link.writer): link.outputs for link in links}
        self.doubts: dict[str, float] = {}
        """The largest relative error of the scales of each weight that has any."""
        self.is_used = False
        """Whether a whole link was rescaled, as a calibration does it."""
        # A norm gives its scales exactly, and they are needed to measure the rows that come after it.
        with np.errstate(all="ignore"):
            for link in sorted(links, key=lambda link: len(weights[self._name(link.writer)].shape)):
                self._measure(link)

    def wanted(self, name: str) -> Parameter:
        original = self._pair.original(name)
        assert original is not None
        if name not in self.doubts:
            return original
        if len(original.shape) == 1 or name.endswith(".bias"):
            offset = self._offsets.get(name, 0)
            values = (original.floats() + offset) * self._rows[name] - offset
            return as_parameter(LazyTensor.of(values.reshape(original.shape).astype(_FLOAT32)))
        rows, columns, count = self._rows.get(name), self._columns.get(name), original.shape[-2]

        def read(start: int, stop: int) -> np.ndarray:
            values, (expert, row) = floats(original, start, stop), np.divmod(np.arange(start, stop), count)
            if rows is not None:
                values *= rows[expert % len(rows), row, None]
            if columns is not None:
                values *= columns[expert] if len(columns) > 1 else columns
            return values

        return as_parameter(LazyTensor.by_rows(original.shape, _FLOAT32, read))

    def _name(self, module: str) -> str:
        return f"{self._block}.{module}.weight"

    def _measure(self, link: Link) -> None:
        writer, readers = self._name(link.writer), [self._name(reader) for reader in link.readers]
        shape = self._weights[writer].shape
        written = (
            self._norm_gains(writer, link.offset)
            if len(shape) == 1
            else self._row_gains(writer, link.outputs)
        )
        read = [self._column_gains(reader, link, len(written.logs)) for reader in readers]
        # A damaged reader must not take the scales from the sound ones, or they would be blamed.
        best = max(read, key=lambda gains: _evidence(written, gains))
        evidence = _evidence(written, best)
        is_used = evidence > 0
        # A few channels may stand out of the noise where the link as a whole does not.
        agrees = np.abs(written.logs - best.logs) < np.minimum(np.abs(written.logs), np.abs(best.logs)) / 2
        if not (is_used or agrees.any()):
            return
        logs, variances = _pooled(
            np.stack([written.logs, best.logs]), np.stack([written.variances, best.variances]), 0
        )
        scales = np.exp(np.where(is_used | agrees, logs, 0)).astype(_FLOAT32)
        doubt = 6 * math.sqrt(variances[np.isfinite(variances)].max(initial=0))
        outputs = np.ones((len(scales), shape[0] if len(shape) == 1 else shape[-2]), _FLOAT32)
        outputs[:, -link.outputs :] = scales
        bias = writer.removesuffix("weight") + "bias"
        self._rows |= {writer: outputs, bias: outputs}
        self._offsets[writer] = link.offset
        self._columns |= dict.fromkeys(readers, 1 / scales[:, link.channels])
        for name in (writer, bias, *readers):
            self.doubts[name] = self.doubts.get(name, 0) + doubt
        self.is_used |= evidence > _CERTAIN

    def _norm_gains(self, name: str, offset: float) -> Gains:
        parameter = self._weights[name]
        got = parameter.floats()[None].astype(np.float64)
        error = precision(parameter) / 4 * got / (got + offset)
        return _gains((got + offset) / (self.wanted(name).floats() + offset), error**2)

    def _row_gains(self, name: str, count: int) -> Gains:
        sums = self._sums(name, by_row=True)[..., -count:]
        return _regressed(sums, self._weights[name].shape[-1])

    def _column_gains(self, name: str, link: Link, experts: int) -> Gains:
        """The writer's scales as this reader undoes them."""
        logs, variances = _regressed(self._sums(name, by_row=False), self._weights[name].shape[-2])
        order = np.argsort(link.channels, kind="stable").reshape(link.outputs, -1)
        gains = _pooled(-logs[:, order], variances[:, order], 2)
        if len(logs) == experts:
            return gains
        return Gains(*(part[None] for part in _pooled(*gains, 0)))

    def _sums(self, name: str, *, by_row: bool) -> np.ndarray:
        """`[3, experts, rows or columns]`: the folder's squares, the products, the source's squares."""
        parameter, wanted = self._weights[name], self.wanted(name)
        *stack, rows, columns = parameter.shape
        sums = np.zeros((3, math.prod(stack), rows if by_row else columns))
        # A fused projection's first rows have no scales of their own to disturb those of the columns.
        plain = rows if by_row else rows - self._fused.get(name, 0) or rows
        for expert in range(math.prod(stack)):
            for start, stop in slabs(parameter, expert):
                first = start - expert * rows
                if (count := min(stop - start, plain - first)) > 0:
                    got, source = (
                        floats(each, start, start + count).astype(np.float64) for each in (parameter, wanted)
                    )
                    for index, (a, b) in enumerate(((got, got), (got, source), (source, source))):
                        if by_row:
                            sums[index, expert, first : first + count] = np.einsum("ij,ij->i", a, b)
                        else:
                            sums[index, expert] += np.einsum("ij,ij->j", a, b)
        return sums


def _regressed(sums: np.ndarray, count: int) -> Gains:
    got, products, source = sums
    return _gains(products / source, (got * source / products**2 - 1) / count)


def _gains(ratios: np.ndarray, variances: np.ndarray) -> Gains:
    known = np.isfinite(ratios) & (ratios > 0) & np.isfinite(variances)
    return Gains(np.where(known, np.log(ratios), 0), np.where(known, np.maximum(variances, 1e-16), np.inf))


def _pooled(logs: np.ndarray, variances: np.ndarray, axis: int) -> Gains:
    """The mean along an axis, weighted by inverse variance."""
    total = (1 / variances).sum(axis)
    return Gains(np.nan_to_num((logs / variances).sum(axis) / total), 1 / total)


def _evidence(written: Gains, read: Gains) -> float:
    """How much lower chi-squared is if the reader undoes the writer's scales than if it ignores them."""
    weights = 1 / (written.variances + read.variances)
    # Damage to a few channels is left for the bounds to place.
    scales, undone = (np.clip(gains.logs, -1, 1) for gains in (written, read))

    def misfit(logs: np.ndarray) -> float:
        common = (weights * logs).sum() / (weights.sum() + 1e-20)
        return float((weights * (logs - common) ** 2).sum() + (common / _COMMON_GAIN) ** 2)

    return misfit(undone) - misfit(undone - scales)
