"""Find where a block lets channel scales pass from one weight into others, by running it.

AWQ scales a norm or a matrix's rows, and divides the columns of the matrices that read the result. No names
are assumed here. Each weight of the source is given large, unequal scales in turn. It has a link if they
arrive at other matrices unmixed, and if the block's output is the same once they are taken out there.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint.config import text_section
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.streamed import Call, StreamedModel, first_array, tapped

_TOLERANCE = 1e-3


class Link(NamedTuple):
    writer: str
    """A norm or a matrix, by its module's path within the block."""
    outputs: int
    """How many of its last outputs may be scaled. A fused projection has others before them."""
    offset: float
    """1 for a norm that multiplies by `1 + weight`, as Gemma's does."""
    readers: tuple[str, ...]
    channels: np.ndarray
    """For each of the readers' columns, the scaled output that it reads. Grouped heads share some."""


def find_links(pair: ModelPair, probes: Sequence[Probe]) -> dict[str, list[Link]]:
    """By block. Blocks with the same parameters are tried once, and one that no probe reaches has none."""
    twin, shapes = pair.twin(), pair.layout.shapes
    kinds: dict[str, tuple] = dict.fromkeys(pair.layout.labels, ())
    for name, shape in shapes.items():
        if block := pair.layout.block_of(name):
            kinds[block] += ((name.removeprefix(f"{block}."), shape),)
    found: dict[tuple, list[Link]] = {}

    def trying(call: Call) -> Any:
        if call.path in kinds and kinds[call.path] not in found:
            found[kinds[call.path]] = list(_Trial(pair, twin, call, dict(kinds[call.path])).links())
        return call.run()

    twin.run([lambda: twin.forward(probes[-1], trying)])
    return {block: found.get(kind, []) for block, kind in kinds.items()}


class _Trial:
    def __init__(
        self, pair: ModelPair, twin: StreamedModel, call: Call, shapes: dict[str, tuple[int, ...]]
    ) -> None:
        self._pair, self._twin, self._call, self._shapes = pair, twin, call, shapes
        self._modules = {
            name.removesuffix(".weight"): shape for name, shape in shapes.items() if name.endswith(".weight")
        }
        self._matrices = {
            f"{call.path}.{module}": shape for module, shape in self._modules.items() if len(shape) > 1
        }
        self._seen: dict[tuple[str, int], tuple[np.ndarray, Any]] = {}
        """The input and the output of each call of a matrix."""
        self._output = self._run(None, [])

    def links(self) -> Iterator[Link]:
        for writer, shape in self._modules.items():
            if len(shape) == 1:
                tries = [Link(writer, shape[0], offset, (), np.arange(shape[0])) for offset in (0.0, 1.0)]
            else:
                tries = [
                    Link(writer, count, 0.0, (), channels)
                    for count, channels in self._maps()
                    if count <= shape[-2]
                ]
            if link := next(filter(None, map(self._proven, tries)), None):
                yield link

    def _maps(self) -> Iterator[tuple[int, np.ndarray]]:
        """How columns may read a run of outputs: one each, or one head of values for several heads."""
        config = text_section(self._pair.source.config)
        heads, shared = config.get("num_attention_heads"), config.get("num_key_value_heads")
        for columns in sorted({shape[-1] for shape in self._matrices.values()}):
            yield columns, np.arange(columns)
            if (
                isinstance(heads, int)
                and isinstance(shared, int)
                and 0 < shared < heads
                and not columns % heads
            ):
                values = np.arange(columns // heads * shared)
                yield len(values), values.reshape(shared, -1).repeat(heads // shared, axis=0).reshape(-1)

    def _proven(self, link: Link) -> Link | None:
        scales = np.random.default_rng(0).uniform(1.5, 3, link.outputs).astype(np.float32)
        shape, prefix = self._modules[link.writer], f"{self._call.path}.{link.writer}"
        outputs = np.ones(shape[0] if len(shape) == 1 else shape[-2], np.float32)
        outputs[-link.outputs :] = scales

        def scaled(name: str) -> mx.array:
            value, factor = self._pair.read_original(name), mx.array(outputs)
            if name.endswith(".bias"):
                return value * factor
            return (
                (value + link.offset) * factor - link.offset if value.ndim == 1 else value * factor[:, None]
            )

        names = [f"{prefix}.{part}" for part in ("weight", "bias") if f"{link.writer}.{part}" in self._shapes]
        if any(self._pair.layout.shapes[name][-1] != len(outputs) for name in names[1:]):
            return None
        readers: list[str] = []
        with self._twin.holding(names, scaled):
            output = self._run(scales[link.channels], readers)
        # The residual stream can be far larger than what the block adds to it.
        stream = np.asarray(self._call.input)
        given = stream if stream.shape == output.shape else 0
        if readers and link.writer not in readers and _same(output - given, self._output - given):
            return link._replace(readers=tuple(dict.fromkeys(readers)))
        return None

    def _run(self, scales: np.ndarray | None, readers: list[str]) -> np.ndarray:
        """Run the block. A matrix whose input comes with these scales joins `readers`, and undoes them."""
        calls: Counter[str] = Counter()

        def undoing(call: Call) -> Any:
            given = call.input
            if (
                call.path not in self._matrices
                or given is None
                or given.shape[-1:] != self._matrices[call.path][-1:]
            ):
                return call.run()
            calls[call.path] += 1
            key, values = (call.path, calls[call.path]), np.asarray(given)
            if scales is None:
                self._seen[key] = values, call.run()
                return self._seen[key][1]
            if (
                key in self._seen
                and values.shape[-1] == len(scales)
                and _same(values / scales, self._seen[key][0])
            ):
                readers.append(call.path.removeprefix(f"{self._call.path}."))
                return self._seen[key][1]
            return call.run()

        with tapped(undoing):
            return np.asarray(first_array(self._call.rehearse()))


def _same(got: np.ndarray, wanted: np.ndarray) -> bool:
    return got.shape == wanted.shape and bool(
        np.linalg.norm(got - wanted) < _TOLERANCE * np.linalg.norm(wanted)
    )
