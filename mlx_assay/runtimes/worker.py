"""The process in which a stock runtime opens and runs folders. `process.py` starts it."""

import errno
import gc
import importlib
import os
import sys
import threading
import traceback
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import mlx.core as mx

from mlx_assay.runtimes.layers import quick_on_cpu, run_sweep
from mlx_assay.runtimes.messages import (
    CLOSE,
    CLOSED,
    DONE,
    READY,
    Listen,
    Logits,
    Open,
    Raised,
    Retrieve,
    Sweep,
    WeightWanted,
)
from mlx_assay.upstream.mlx.cpu_attention import quick_exponentials

# MLX keeps freed buffers for reuse, by default without bound.
_CACHE_BYTES = 1 << 26


def main(runtime: str, descriptor: str, trusted: str = "") -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = Connection(int(descriptor))
    # Imports make no garbage, and looking for it takes a fifth of their time.
    gc.disable()
    if runtime in ("mlx-lm", "mlx-audio") and not trusted:
        # Neither brings PyTorch when it is installed, and transformers would spend seconds on importing it.
        sys.modules["torch"] = None  # type: ignore[assignment]
    if not trusted:
        from mlx_assay.upstream.transformers.remote_code import forbid_remote_code

        forbid_remote_code()
    module = importlib.import_module(f"mlx_assay.runtimes.{runtime.replace('-', '_')}")
    mx.set_cache_limit(_CACHE_BYTES)
    gc.freeze()
    gc.enable()
    connection.send(READY)

    folder = None
    while True:
        request = connection.recv()
        try:
            if isinstance(request, Open):
                mx.set_default_device(getattr(mx, request.device))
                folder, opened = module.open_folder(request, bool(trusted))
                connection.send(opened)
            elif isinstance(request, Retrieve | Listen):
                mx.set_default_device(getattr(mx, request.device))
                with quick_on_cpu(), quick_exponentials():
                    for answer in module.answer(request):
                        connection.send(answer)
                connection.send(DONE)
            elif request == CLOSE:
                folder = None
                gc.collect()
                mx.clear_cache()
                connection.send(CLOSED)
            else:
                _run(connection, folder, request)
        # Some definitions exit when they miss a package.
        except (Exception, SystemExit) as error:
            connection.send(_described(error))


def _run(connection: Connection, folder: Any, sweeps: list[Sweep]) -> None:
    def answer(sweep: int, prompt: int, values: Any) -> None:
        connection.send(Logits(sweep, prompt, values))

    def ask(name: str) -> Any:
        connection.send(WeightWanted(name))
        return connection.recv()

    with quick_on_cpu():
        for number, sweep in enumerate(sweeps):
            run_sweep(folder, sweep, partial(answer, number), ask)
    connection.send(DONE)


def _described(error: BaseException) -> Raised:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals["__name__"]
    is_ours = module == __name__ or module.startswith("mlx_assay.runtimes.")
    # A config can name a module of the runtime's own, and no installation would bring one that it lacks.
    lacks_package = isinstance(error, ImportError) and not (error.name or "").startswith(
        ("mlx_lm.", "mlx_vlm.", "mlx_audio.")
    )
    is_machines = (
        lacks_package
        or isinstance(error, MemoryError | SystemExit)
        or (isinstance(error, OSError) and error.errno not in (None, errno.ENOENT))
    )
    summary = f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"
    return Raised(summary, "".join(traceback.format_exception(error)), not (is_ours or is_machines))


def _end_with_parent() -> None:
    """The parent holds the other end of stdin, which closes however it ends."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
