"""Find what a `sanitize` makes each output from, by reading its graph and computing nothing.

Most outputs are renamed, stacked or split source tensors, and so are runs of the source's elements. Those
can be streamed from the source's files, however large they are.
"""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.checkpoint.arrays import mlx_dtype, numpy_dtype, to_mlx, to_numpy
from mlx_assay.checkpoint.quantized import Packed
from mlx_assay.errors import InputError
from mlx_assay.models.family import is_own_fault
from mlx_assay.transforms.basis import Basis, rebased
from mlx_assay.upstream.mlx.tracing import graph_events

Sanitize = Callable[[dict[str, mx.array]], dict[str, mx.array]]

# Shorter runs, such as a split along the last axis gives, are cheaper to compute than to map one by one.
_MAX_RUNS = 4096
_KEEPS_ORDER = {"Reshape", "ExpandDims", "Squeeze", "Flatten", "Unflatten", "Copy", "StopGradient"}


class Span(NamedTuple):
    """Elements `[start, stop)` of a source tensor, in row-major order."""

    source: str
    start: int
    stop: int


class Provenance(NamedTuple):
    shape: tuple[int, ...]
    dtype: mx.Dtype
    sources: tuple[str, ...]
    spans: tuple[Span, ...] | None
    """None if the tensor takes arithmetic or a transposition."""


def cut(spans: tuple[Span, ...], start: int, stop: int) -> Iterator[Span]:
    """Elements `[start, stop)` of the spans laid end to end."""
    position = 0
    for span in spans:
        length = span.stop - span.start
        first, last = max(start - position, 0), min(stop - position, length)
        if first < last:
            yield Span(span.source, span.start + first, span.start + last)
        position += length
        if position >= stop:
            return


def trace(sanitize: Sanitize, placeholders: Mapping[str, mx.array]) -> dict[str, Provenance]:
    names: list[str] = []

    def traced(*arrays: mx.array) -> tuple[mx.array, ...]:
        outputs = sanitize(dict(zip(placeholders, arrays, strict=True)))
        names.extend(outputs)
        return tuple(outputs.values())

    events = graph_events(traced, placeholders.values())

    nodes: dict[str, Provenance] = {}
    for event in events:
        if event["type"] == "inputs":
            for name, (node, shape, dtype) in zip(placeholders, event["inputs"], strict=True):
                nodes[node] = Provenance(shape, dtype, (name,), (Span(name, 0, math.prod(shape)),))
        elif event["type"] == "constants":
            nodes |= {
                node: Provenance(value.shape, value.dtype, (), None) for node, value in event["constants"]
            }
        elif event["type"] == "primitive":
            inputs = [nodes[node] for node, _, _ in event["inputs"]]
            sources = tuple(dict.fromkeys(source for origin in inputs for source in origin.sources))
            for index, (node, shape, dtype) in enumerate(event["outputs"]):
                spans = _spans_after(event["name"], event["arguments"], inputs, index)
                nodes[node] = Provenance(shape, dtype, sources, spans)
    outputs = next(event["outputs"] for event in events if event["type"] == "outputs")
    return {name: nodes[node] for name, (node, _, _) in zip(names, outputs, strict=True)}


def _spans_after(
    operation: str, arguments: list[Any], inputs: list[Provenance], output: int
) -> tuple[Span, ...] | None:
    if not inputs or any(origin.spans is None for origin in inputs):
        return None
    first = inputs[0]
    if operation in _KEEPS_ORDER:
        return first.spans
    if operation == "Concatenate":
        axis = arguments[0]
        return _interleave([(origin, 0, origin.shape[axis]) for origin in inputs], axis)
    if operation == "Split":
        cuts, axis = arguments
        start, stop = list(pairwise((0, *cuts, first.shape[axis])))[output]
        return _interleave([(first, start, stop)], axis)
    if operation == "Slice":
        starts, stops, strides = arguments
        axes = [axis for axis, size in enumerate(first.shape) if (starts[axis], stops[axis]) != (0, size)]
        if len(axes) == 1 and set(strides) == {1}:
            return _interleave([(first, starts[axes[0]], stops[axes[0]])], axes[0])
    return None


def _interleave(parts: list[tuple[Provenance, int, int]], axis: int) -> tuple[Span, ...] | None:
    """The spans of `concatenate([origin[start:stop] along the axis, ...], axis)`."""
    shape = parts[0][0].shape
    axis %= len(shape)
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if outer * len(parts) > _MAX_RUNS or any(not 0 <= a <= b <= part.shape[axis] for part, a, b in parts):
        return None
    return tuple(
        span
        for index in range(outer)
        for origin, start, stop in parts
        for span in cut(
            origin.spans or (),
            (index * origin.shape[axis] + start) * inner,
            (index * origin.shape[axis] + stop) * inner,
        )
    )


@dataclass(frozen=True)
class MappedTensor(LazyTensor):
    sources: tuple[str, ...]
    spans: tuple[Span, ...] | None
    """The runs of source elements that it consists of, or None if `sanitize` computes it."""
    packed: Packed | None = None
    """Where the source is quantized in a way that MLX can store."""


def map_tensors(
    tensors: Mapping[str, LazyTensor],
    model: nn.Module,
    packed: Mapping[str, Packed] | None = None,
    sanitize: Sanitize | None = None,
) -> dict[str, MappedTensor]:
    """What `sanitize`, by default the model's, makes of these tensors. No weight is read."""
    sanitize = sanitize or getattr(model, "sanitize", dict)
    try:
        origins = trace(sanitize, _placeholders(tensors))
    except KeyError as error:
        raise Misfit(f"The checkpoint lacks the tensor {error}") from error
    except (ValueError, IndexError, AssertionError, RuntimeError, TypeError, ArithmeticError) as error:
        if is_own_fault(error):
            raise
        raise InputError(
            f"The tensors do not fit config.json ({error}). Check the config's sizes."
        ) from error

    # Two results are kept, because threads read the end of one tensor and the start of the next together.
    compute = lru_cache(maxsize=2)(partial(_compute, sanitize, tensors))
    computing = threading.Lock()

    def read_computed(name: str, start: int, stop: int) -> np.ndarray:
        with computing:
            return compute(name, origins[name].sources)[start:stop]

    mapped = {}
    for name, (shape, dtype, sources, spans) in origins.items():
        if spans:
            read = partial(read_spans, tensors, spans)
            kept = _packed_rows(tensors, packed or {}, shape, spans)
            mapped[name] = MappedTensor(shape, tensors[spans[0].source].dtype, read, sources, spans, kept)
        else:
            mapped[name] = MappedTensor(
                shape, numpy_dtype(dtype), partial(read_computed, name), sources, None
            )
    return mapped


def in_basis(weights: Mapping[str, MappedTensor], basis: Basis) -> dict[str, MappedTensor]:
    """All the weights, after these changes of basis."""
    return dict(weights) | {
        name: MappedTensor(tensor.shape, tensor.dtype, tensor.read_flat, weights[name].sources, None)
        for name, tensor in rebased(weights, basis).items()
    }


class Misfit(InputError):
    """Tensors that are not the model's. `sizes` are those that the config implies and a tensor lacks."""

    def __init__(
        self, cause: str, missing: Sequence[str] = (), surplus: Sequence[str] = (), sizes: Sequence[int] = ()
    ) -> None:
        self.cause, self.missing, self.surplus, self.sizes = cause, list(missing), list(surplus), sizes
        super().__init__(f"{cause}. Check that config.json and the weights come from the same model.")


def check_fit(tensors: Mapping[str, LazyTensor | mx.array], model: nn.Module) -> None:
    """Refuse a missing, surplus or misshapen tensor."""
    expected = dict(tree_flatten(model.parameters()))
    missing, surplus = sorted(expected.keys() - tensors.keys()), sorted(tensors.keys() - expected.keys())
    if missing:
        raise Misfit(f"The checkpoint lacks {some_tensors(missing)}", missing, surplus)
    if surplus:
        raise Misfit(f"The model has no place for {some_tensors(surplus)}", surplus=surplus)
    for name, array in expected.items():
        tensor, shape = tensors[name], array.shape
        if isinstance(tensor, LazyTensor) and not tensor.is_float and mx.issubdtype(array.dtype, mx.floating):
            raise Misfit(f"Tensor {name} is {tensor.dtype}, and the model needs floats")
        if tensor.shape != shape:
            cause = f"Tensor {name} has the shape {list(tensor.shape)}, and config.json implies {list(shape)}"
            raise Misfit(cause, sizes=[size for size in shape if size not in tensor.shape])


def some_tensors(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _placeholders(tensors: Mapping[str, LazyTensor]) -> dict[str, mx.array]:
    return {name: mx.zeros(tensor.shape, mlx_dtype(tensor.dtype)) for name, tensor in tensors.items()}


def read_spans(
    tensors: Mapping[str, LazyTensor], spans: tuple[Span, ...], start: int, stop: int
) -> np.ndarray:
    runs = [tensors[span.source].read_flat(span.start, span.stop) for span in cut(spans, start, stop)]
    return runs[0] if len(runs) == 1 else np.concatenate(runs)


def _packed_rows(
    tensors: Mapping[str, LazyTensor],
    packed: Mapping[str, Packed],
    shape: tuple[int, ...],
    spans: tuple[Span, ...],
) -> Packed | None:
    """The codes of a weight that consists of whole rows of sources with one width."""
    names = {span.source for span in spans}
    if not names <= packed.keys() or len({packed[name][:3] for name in names}) > 1:
        return None
    first, row = packed[spans[0].source], shape[-1]
    if any(tensors[span.source].shape[-1] != row or span.start % row or span.stop % row for span in spans):
        return None
    is_changed = any(packed[name].decoded is not tensors[name] for name in names)

    def part(index: int, like: LazyTensor) -> LazyTensor:
        length = like.shape[-1]
        runs = tuple(Span(name, start // row * length, stop // row * length) for name, start, stop in spans)
        read = partial(read_spans, {name: packed[name].parts[index] for name in names}, runs)
        return LazyTensor((*shape[:-1], length), like.dtype, read)

    return first._replace(parts=() if is_changed else tuple(starmap(part, enumerate(first.parts))))


def _compute(
    sanitize: Sanitize, tensors: Mapping[str, LazyTensor], name: str, sources: tuple[str, ...]
) -> np.ndarray:
    """One flat output. `sanitize` sees every name, but only this output's sources hold data."""
    weights = _placeholders(tensors) | {source: to_mlx(tensors[source].read()) for source in sources}
    result = to_numpy(mx.contiguous(sanitize(weights)[name].reshape(-1)))
    del weights
    mx.clear_cache()
    return result
