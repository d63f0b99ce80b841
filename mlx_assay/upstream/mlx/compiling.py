"""Turn off `mx.compile`, inside which no array can be evaluated, and so no layer be loaded or watched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

_open: list[None] = []


@contextmanager
def uncompiled() -> Iterator[None]:
    """MLX cannot be asked for its mode, so this goes back to the one that a process starts in."""
    mx.disable_compile()
    _open.append(None)
    try:
        yield
    finally:
        _open.pop()
        if not _open and "MLX_DISABLE_COMPILE" not in os.environ:
            mx.enable_compile()
