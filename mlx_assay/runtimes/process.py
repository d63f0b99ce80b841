"""Start a stock runtime in a process of its own, and keep that process for the next verification.

It is a plain subprocess, because `multiprocessing` would import the caller's main module again, and a
pool's workers may not use it at all.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from mlx_assay.log import logger
from mlx_assay.macos import usable_cores
from mlx_assay.runtimes.messages import CLOSE, CLOSED, READY, Raised
from mlx_assay.upstream.blas import half_the_blas_threads

# With these, MLX would take the worker for one of a launch's ranks.
_LAUNCH_VARIABLES = (
    "MLX_RANK",
    "MLX_HOSTFILE",
    "MLX_WORLD",
    "MLX_IBV",
    "MLX_JACCL",
    "OMPI_",
    "PMIX_",
    "NCCL_",
)
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
# Past this, starting another worker is quicker than waiting for one to finish what nobody wants.
CLOSING_SECONDS = 2


class RuntimeRaised(Exception):
    """The stock runtime raised or crashed on a folder, as it would for whoever downloads it."""


class WorkerFailed(Exception):
    """The worker ended for a reason that says nothing about the folder."""


class Worker:
    def __init__(self, runtime: str, trusted: bool) -> None:
        self.runtime, self._trusted, self._is_ready = runtime, trusted, False
        environment = {
            key: value for key, value in os.environ.items() if not key.startswith(_LAUNCH_VARIABLES)
        }
        environment |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "HF_HUB_OFFLINE": "1"}
        # It works beside its parent, and thread pools that share a core slow each other tenfold.
        environment.setdefault("OPENBLAS_NUM_THREADS", str(max(1, usable_cores() // 2)))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the process)
        ours, theirs = socket.socketpair()
        # -P keeps the working folder, which may be a checkpoint's, off the module path.
        command = [sys.executable, "-P", "-m", "mlx_assay.runtimes.worker", runtime, str(theirs.fileno())]
        with theirs:
            self.process = subprocess.Popen(
                [*command, *["trusted"] * trusted],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self.stop = weakref.finalize(self, _stop, os.getpid(), self.process, self._connection, self._log)

    def send(self, message: object) -> None:
        # If the worker has ended, `receive` says why.
        with suppress(OSError):
            self._connection.send(message)

    def receive(self) -> Any:
        try:
            # The worker is busy for as long as a thread waits here.
            with half_the_blas_threads():
                message = self._connection.recv()
        except (EOFError, OSError) as error:
            raise self._ending() from error
        if isinstance(message, Raised):
            logger.debug("In %s:\n%s", self.runtime, message.traceback)
            raise (RuntimeRaised if message.by_runtime else WorkerFailed)(message.summary)
        if isinstance(message, str) and message == READY:
            self._is_ready = True
            return self.receive()
        return message

    def give_back(self) -> None:
        """Let go of the folder, and wait for the next one. A worker that ran a checkpoint's code ends."""
        if self._trusted or not self._closes() or _idle.setdefault((self.runtime, False), self) is not self:
            self.stop()

    def _closes(self) -> bool:
        self.send(CLOSE)
        deadline = time.monotonic() + CLOSING_SECONDS
        with suppress(EOFError, OSError):
            while (left := deadline - time.monotonic()) > 0 and self._connection.poll(left):
                message = self._connection.recv()
                if not isinstance(message, str):
                    continue
                self._is_ready |= message == READY
                if message == CLOSED:
                    return True
        return False

    def _ending(self) -> Exception:
        status = self.process.wait()
        self._log.seek(0)
        output = self._log.read().decode(errors="replace").strip()
        logger.debug("%s ended with status %d:\n%s", self.runtime, status, output)
        if status < 0:
            how = f"its process ended with the signal {-status}, {signal.strsignal(-status)}"
            return RuntimeRaised(how) if self._is_ready and -status in _CRASHES else WorkerFailed(how)
        last_line = output.rpartition("\n")[2][:200].rstrip(".")
        return WorkerFailed(f"its process ended with status {status}: {last_line}")


_idle: dict[tuple[str, bool], Worker] = {}
os.register_at_fork(after_in_child=_idle.clear)


def start_early(runtime: str, trusted: bool) -> None:
    """Let a worker import its runtime, which takes seconds, while the caller does other things."""
    _idle.setdefault((runtime, trusted), take_worker(runtime, trusted))


def take_worker(runtime: str, trusted: bool) -> Worker:
    """A worker for the caller alone. Only one that is `trusted` runs a checkpoint's own code."""
    worker = _idle.pop((runtime, trusted), None)
    return worker if worker and worker.process.poll() is None else Worker(runtime, trusted)


def _stop(owner: int, process: subprocess.Popen[bytes], *files: Any) -> None:
    # A fork inherits the object, but the process stays its parent's.
    if os.getpid() == owner:
        process.kill()
        process.wait()
    for file in (process.stdin, *files):
        assert file is not None
        file.close()
