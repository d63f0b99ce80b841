"""Before a model is blamed for what a GPU computed, ask the CPU."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import mlx.core as mx

from mlx_assay.devices.mlx_gpu import uses_gpu
from mlx_assay.devices.torch_gpu import offered_gpu
from mlx_assay.devices.trust import DEVICE_VARIABLE, describe
from mlx_assay.errors import DownloadFailed
from mlx_assay.log import logger, notice

T = TypeVar("T")


def confirmed_on_cpu(
    work: Callable[[], T], failures: Callable[[T], object], overruled: Callable[[], None] = lambda: None
) -> T:
    """Do the work. If it raises or has `failures` where a GPU is in use, the CPU's result stands instead.

    `overruled` is called when the CPU's failures are not the GPU's.
    """
    if not (uses_gpu() or offered_gpu()):
        return work()
    try:
        result = work()
        if not (first := failures(result)):
            return result
        del result
        notice("A check failed with a GPU in use, so it is repeated on the CPU")
    except (OSError, DownloadFailed):
        raise
    except Exception as error:
        logger.debug("The traceback:", exc_info=True)
        first = describe(error)
        notice(f"A check stopped with a GPU in use ({first}), so it is repeated on the CPU")
    with _cpu_only():
        result = work()
    if failures(result) != first:
        overruled()
        notice(
            "Note: the CPU does not confirm what the GPU found, and its result stands. Please report this "
            f"with the output of `mlx-assay doctor`. {DEVICE_VARIABLE}=cpu keeps every command off the GPU."
        )
    return result


@contextmanager
def _cpu_only() -> Iterator[None]:
    """For MLX and PyTorch alike. The choice is in the environment, so that worker processes inherit it."""
    before = os.environ.get(DEVICE_VARIABLE)
    os.environ[DEVICE_VARIABLE] = "cpu"
    try:
        with mx.stream(mx.cpu):
            yield
    finally:
        if before is None:
            del os.environ[DEVICE_VARIABLE]
        else:
            os.environ[DEVICE_VARIABLE] = before
