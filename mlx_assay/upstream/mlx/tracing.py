"""Read the graph that a function of MLX arrays builds, without computing it.

`mx.export_function` describes the graph to a callback, in a format that may change. It cannot
trace `mx.eval` or `mx.contiguous`. Neither changes a value, so both are patched out for the call.
"""

from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx


def graph_events(function: Callable[..., Any], inputs: Iterable[mx.array]) -> list[dict[str, Any]]:
    """Events whose "type" is "inputs", "constants", "primitive" or "outputs", among others."""
    events: list[dict[str, Any]] = []
    saved = mx.contiguous, mx.eval
    mx.contiguous, mx.eval = (lambda array, *_, **__: array), (lambda *_: None)
    try:
        mx.export_function(events.append, function, *inputs)
    finally:
        mx.contiguous, mx.eval = saved
    return events
