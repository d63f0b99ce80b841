"""Find what a `sanitize` makes each output from, by reading its graph and computing nothing.

Most outputs are renamed, stacked or split source tensors, and so are runs of the source's elements. Those
can be streamed from the source's files, however large they are.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import mlx.core as mx

Sanitize = Callable[[dict[str, mx.array]], dict[str, mx.array]]

# Shorter runs, such as a split along the last axis gives, are cheaper to compute than to map one by one.
_MAX_RUNS = 4096
_KEEPS_ORDER = {"Reshape", "ExpandDims", "Squeeze", "Flatten", "Unflatten", "Copy", "StopGradient"}


class Span(NamedTuple):
    """Elements `[start, stop)` of a source tensor, in row-major order."""

    source: str
    start: int
    stop: int


class Origin(NamedTuple):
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


def trace(sanitize: Sanitize, placeholders: Mapping[str, mx.array]) -> dict[str, Origin]:
    names: list[str] = []

    def traced(*arrays: mx.array) -> tuple[mx.array, ...]:
        outputs = sanitize(dict(zip(placeholders, arrays, strict=True)))
        names.extend(outputs)
        return tuple(outputs.values())

    events: list[dict[str, Any]] = []
    with _without_memory_hints():
        mx.export_function(events.append, traced, *placeholders.values())

    nodes: dict[str, Origin] = {}
    for event in events:
        if event["type"] == "inputs":
            for name, (node, shape, dtype) in zip(placeholders, event["inputs"], strict=True):
                nodes[node] = Origin(shape, dtype, (name,), (Span(name, 0, math.prod(shape)),))
        elif event["type"] == "constants":
            nodes |= {node: Origin(value.shape, value.dtype, (), None) for node, value in event["constants"]}
        elif event["type"] == "primitive":
            inputs = [nodes[node] for node, _, _ in event["inputs"]]
            sources = tuple(dict.fromkeys(source for origin in inputs for source in origin.sources))
            for index, (node, shape, dtype) in enumerate(event["outputs"]):
                spans = _spans_after(event["name"], event["arguments"], inputs, index)
                nodes[node] = Origin(shape, dtype, sources, spans)
    outputs = next(event["outputs"] for event in events if event["type"] == "outputs")
    return {name: nodes[node] for name, (node, _, _) in zip(names, outputs, strict=True)}


@contextmanager
def _without_memory_hints() -> Iterator[None]:
    """MLX cannot trace these two calls, and neither changes a value."""
    saved = mx.contiguous, mx.eval
    mx.contiguous, mx.eval = (lambda array, *_, **__: array), (lambda *_: None)
    try:
        yield
    finally:
        mx.contiguous, mx.eval = saved


def _spans_after(
    operation: str, arguments: list[Any], inputs: list[Origin], output: int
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


def _interleave(parts: list[tuple[Origin, int, int]], axis: int) -> tuple[Span, ...] | None:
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
