"""What a long job asks of macOS: no sleep, more open files, and weights that stay in memory."""

import os
import resource
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

# macOS's OPEN_MAX. Its setrlimit may refuse more, even under a hard limit of infinity.
_OPEN_FILES = 10_240


def allow_open_files() -> None:
    """Raise the soft limit, which is 256 in a Mac's terminal. mlx-lm does so when it is imported."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextmanager
def awake() -> Iterator[None]:
    """Keep an idle Mac from sleeping. `caffeinate` watches this process, so it ends even after a kill."""
    if (program := shutil.which("caffeinate")) is None:
        yield
        return
    command, null = [program, "-i", "-w", str(os.getpid())], subprocess.DEVNULL
    with subprocess.Popen(command, stdin=null, stdout=null, stderr=null) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def wired() -> Iterator[None]:
    """Keep the GPU's buffers from being paged out, up to the size that Metal recommends, as mlx-lm does."""
    import mlx.core as mx

    if (size := mx.device_info().get("max_recommended_working_set_size")) is None:
        yield
        return
    before = mx.set_wired_limit(int(size))
    try:
        yield
    finally:
        # The limit must not change under an evaluation that is still running.
        mx.synchronize()
        mx.set_wired_limit(before)


def usable_cores() -> int:
    """Linux may bind a process to some of the cores. macOS does not, and lacks the call."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
