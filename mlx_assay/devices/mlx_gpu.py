"""MLX's GPU, Metal or CUDA: whether it is in use, and how a job leaves it for the CPU."""

import os
from collections.abc import Callable, Mapping
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_assay.devices.trust import SelfCheck, gpu_allowed, passes, require_close
from mlx_assay.upstream.mlx.compiling import uncompiled

Results = Mapping[str, mx.array]

# As shares of the largest value. A GPU's 16-bit results are held against the CPU's float32 ones.
TOLERANCES = {"float32": 2e-3, "float16": 0.02, "bfloat16": 0.08}


def uses_gpu() -> bool:
    return mx.default_device() != mx.cpu and gpu_allowed()


def gpu_name() -> str:
    return "MLX's Metal GPU" if mx.metal.is_available() else "MLX's CUDA GPU"


def gpu_model() -> str:
    return str(mx.device_info(mx.gpu).get("device_name", "unnamed"))


def mlx_check(work: str, run: Callable[[], None], instead: str = "runs on the CPU") -> SelfCheck:
    return SelfCheck(work, gpu_name(), _versions, run, instead)


def comparison(work: str, compute: Callable[[str], Results], dtype: str) -> SelfCheck:
    """A check that `compute(dtype)` on the GPU gives what `compute("float32")` gives on the CPU."""
    return mlx_check(work, partial(_compare, compute, dtype))


def choose_device(checks: Callable[[], list[SelfCheck]]) -> None:
    """Unless the GPU passes all of these, MLX uses the CPU from now on, in this process."""
    if mx.default_device() != mx.cpu and not (gpu_allowed() and all(map(passes, checks()))):
        mx.set_default_device(mx.cpu)


def draw(*shape: int, seed: int = 0) -> mx.array:
    """Normal float32 values that any 16-bit float holds exactly. MLX's own generator is left alone."""
    values = np.random.default_rng([seed, *shape]).normal(size=shape).clip(-3.9, 3.9)
    return mx.array((np.round(values * 64) / 64).astype(np.float32))


def _compare(compute: Callable[[str], Results], dtype: str) -> None:
    # On a CPU, `mx.compile` runs `g++`. That takes seconds, and a Mac without it asks to install Xcode.
    with mx.stream(mx.cpu), uncompiled():
        expected = _evaluated(compute("float32"))
    # A small error shows only in float32, and each dtype has kernels of its own.
    for name in dict.fromkeys(("float32", dtype)):
        with mx.stream(mx.gpu):
            found = _evaluated(compute(name))
        for what in expected:
            require_close(f"{what} in {name}", found[what], expected[what], TOLERANCES[name])


def _evaluated(results: Results) -> dict[str, np.ndarray]:
    return {what: np.array(values.astype(mx.float32)) for what, values in results.items()}


def _versions() -> list[str]:
    from importlib.metadata import version

    return [gpu_model(), mx.__version__, version("mlx-lm"), os.environ.get("MLX_ENABLE_TF32", "")]
