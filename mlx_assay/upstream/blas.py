"""Replace the reference BLAS in MLX's Linux wheel, whose matmul is 40 to 80 times slower than OpenBLAS."""

import ctypes
import os
import sys
from importlib.util import find_spec
from pathlib import Path


def use_tuned_blas() -> None:
    """Put our `cblas_sgemm` ahead of MLX's. It has no effect once `mlx.core` is imported."""
    if sys.platform != "linux":
        return
    forwarder, openblas = find_spec("mlx_assay.upstream._cblas"), find_spec("scipy_openblas32")
    if not (forwarder and forwarder.origin and openblas and openblas.origin):
        return
    # Idle OpenBLAS threads otherwise spin for 2^26 cycles, and starve PyTorch's pool on a small machine.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    library = Path(openblas.origin).parent / "lib" / "libscipy_openblas.so"
    ctypes.CDLL(forwarder.origin, mode=ctypes.RTLD_GLOBAL).forward_cblas_to(os.fsencode(library))
