"""Real processes on MLX's ring backend, on free ports of 127.0.0.1."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
COMMAND = ("-m", "mlx_assay")


class Ended(NamedTuple):
    status: int
    stdout: str
    stderr: str


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@contextmanager
def started(arguments_by_rank, environment=None):
    """Python with each list of arguments, as one rank. None stands for a rank that never starts."""
    hosts = [[f"127.0.0.1:{port}"] for port in free_ports(len(arguments_by_rank))]
    with ExitStack() as stack:
        hostfile = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        json.dump(hosts, hostfile)
        hostfile.flush()
        processes = []
        for rank, arguments in enumerate(arguments_by_rank):
            if arguments is None:
                continue
            variables = {"MLX_RANK": str(rank), "MLX_HOSTFILE": hostfile.name, **(environment or {})}
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def ended(process, timeout=120):
    stdout, stderr = process.communicate(timeout=timeout)
    return Ended(process.returncode, stdout, stderr)


def run(arguments_by_rank, environment=None):
    with started(arguments_by_rank, environment) as processes:
        return [ended(process) for process in processes]
