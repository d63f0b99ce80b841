"""Recover a rotation of the residual stream, such as QuaRot's (Ashkboos et al. 2024).

Each norm is folded into the matrices that read it. Then those are turned by one orthogonal matrix, and the
matrices that write to the stream by its inverse. The rotation is the solution of a Procrustes problem.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.finding import module_of
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.parameters import Parameter, as_parameter
from mlx_assay.verify.harness.tolerance import output_error
from mlx_assay.verify.weights.bounds import floats, slabs
from mlx_assay.verify.weights.links import Link


def looks_rotated(pair: ModelPair, weights: dict[str, Parameter]) -> bool:
    """Whether the embedding's rows have the source's lengths and other directions. This proves nothing."""
    if pair.embedding not in weights or not (original := pair.original(pair.embedding)):
        return False
    got, wanted = (floats(each, *next(original.chunks())) for each in (weights[pair.embedding], original))
    size = np.linalg.norm(wanted)
    return bool(abs(np.linalg.norm(got) - size) < size / 4 and np.linalg.norm(got - wanted) > size)


class Rotation:
    def __init__(
        self, pair: ModelPair, weights: dict[str, Parameter], links: Mapping[str, Sequence[Link]]
    ) -> None:
        assert pair.embedding
        self._pair, self._weights = pair, weights
        size = weights[pair.embedding].shape[-1]
        text = [name for name in weights if pair.role(name) not in ("tower", "projector")]
        outside = [name for name in text if not pair.layout.block_of(name)]
        heads = [
            name for name in outside if pair.role(module_of(name)) == "head" and name.endswith(".weight")
        ]
        norms = {name: (0.0, heads) for name in outside if weights[name].shape == (size,) and heads}
        for block, each in links.items():
            for link in each:
                if (name := f"{block}.{link.writer}.weight") in text and weights[name].shape == (size,):
                    norms[name] = link.offset, [f"{block}.{reader}.weight" for reader in link.readers]
        self._norms = norms.keys()
        self._readers = {pair.embedding: np.ones(size, np.float32)}
        """What each one's columns are multiplied by before they are turned."""
        for name, (offset, readers) in norms.items():
            folded = (self._original(name).floats() + offset) / (weights[name].floats() + offset)
            self._readers |= dict.fromkeys(readers, folded)
        self._writers = {
            name
            for name in text
            if weights[name].shape[-2:-1] == (size,)
            and name.endswith(".weight")
            and name not in self._readers
        }
        self._turn = self._fitted(size)

    def keeps_function(self, probe: Probe) -> bool:
        """Whether the turned source, with no rounding in it, gives the source's output."""
        runners = map(
            self._pair.runner, (lambda name: mx.array(self.wanted(name).floats()), self._pair.read_original)
        )
        got, right = (runner.run([lambda runner=runner: runner.forward(probe)])[0] for runner in runners)
        return output_error(got, right) < 1e-3

    def wanted(self, name: str) -> Parameter:
        original = self._original(name)
        if name in self._norms:
            return as_parameter(LazyTensor.of(self._weights[name].floats()))
        if name.endswith(".bias") and name.removesuffix("bias") + "weight" in self._writers:
            return as_parameter(LazyTensor.of(original.floats() @ self._turn))
        if name not in self._readers and name not in self._writers:
            return original
        whole = cache(lambda: (self._turn.T @ original.floats()).reshape(-1, original.shape[-1]))

        def read(start: int, stop: int) -> np.ndarray:
            if name in self._writers:
                return whole()[start:stop]
            return (floats(original, start, stop) * self._readers[name]) @ self._turn

        return as_parameter(LazyTensor.by_rows(original.shape, self._turn.dtype, read))

    def _fitted(self, size: int) -> np.ndarray:
        products = np.zeros((size, size))
        for name in (*self._readers, *sorted(self._writers)):
            parameter, original = self._weights[name], self._original(name)
            rows, own = parameter.shape[-2], np.zeros_like(products)
            for expert in range(math.prod(parameter.shape[:-2])):
                if name in self._writers:
                    run = expert * rows, (expert + 1) * rows
                    own += floats(original, *run) @ floats(parameter, *run).T
                    continue
                for run in slabs(parameter, expert):
                    own += (floats(original, *run) * self._readers[name]).T @ floats(parameter, *run)
            # No one tensor decides, whether it is large or damaged.
            products += np.nan_to_num(own / np.linalg.norm(own)) * math.sqrt(math.prod(parameter.shape))
        left, _, right = np.linalg.svd(products)
        return (left @ right).astype(np.float32)

    def _original(self, name: str) -> Parameter:
        original = self._pair.original(name)
        assert original is not None
        return original
