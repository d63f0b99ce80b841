"""Replace the reference BLAS in MLX's Linux wheel, whose matmul is 40 to 80 times slower than OpenBLAS."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

_forwarder: ctypes.CDLL | None = None


def use_tuned_blas() -> None:
    """Put our `cblas_sgemm` ahead of MLX's. It has no effect once `mlx.core` is imported."""
    global _forwarder
    if sys.platform != "linux":
        return
    forwarder, openblas = find_spec("mlx_assay.upstream._cblas"), find_spec("scipy_openblas32")
    if not (forwarder and forwarder.origin and openblas and openblas.origin):
        return
    # Idle OpenBLAS threads otherwise spin for 2^26 cycles, and starve PyTorch's pool on a small machine.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    library = Path(openblas.origin).parent / "lib" / "libscipy_openblas.so"
    _forwarder = ctypes.CDLL(forwarder.origin, mode=ctypes.RTLD_GLOBAL)
    _forwarder.forward_cblas_to(os.fsencode(library))


@contextmanager
def half_the_blas_threads() -> Iterator[None]:
    """Leave the other cores to another process. A product waits for the slowest of its threads."""
    add_neighbours = _forwarder.add_blas_neighbours if _forwarder else lambda _: None
    add_neighbours(1)
    try:
        yield
    finally:
        add_neighbours(-1)
