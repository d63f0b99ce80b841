"""The file system: paths as users give them, files that are whole or absent, locks, and the user's cache."""

import errno
import fcntl
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_assay.errors import InputError

if TYPE_CHECKING:
    import numpy as np

# Small enough that little is left to wait for at the end, and large enough that the disk gets long writes.
_SYNC_BYTES = 1 << 24


def user_path(path: str | Path) -> Path:
    """A path from a command line or a recipe, with `~` expanded. Its `resolve()` cannot raise."""
    # pathlib's own raises on an unknown `~user`.
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111
    try:
        expanded.stat()
    except ValueError as error:
        raise InputError(f"{str(path)!r} cannot be a path. Check it.") from error
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise InputError(f"{path} is in a loop of symbolic links. Remove the link.") from error
    return expanded


def is_out_of_room(error: BaseException) -> bool:
    """Whether a write failed on a full disk, a quota, or the largest file that is allowed."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """A full disk becomes an OSError that names the file, even where a library raised something else."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not is_out_of_room(cause):
            cause = cause.__cause__ or cause.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from error


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk, so that it survives a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":
            # On macOS, fsync stops at the drive's own cache. Network volumes do not have this request.
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        # Some file systems have no such request for a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def rename_durably(path: Path, target: Path) -> None:
    """Rename a file or a folder. After a power cut, `target` is either what it was, or whole."""
    for entry in (*path.rglob("*"), path):
        sync(entry)
    path.replace(target)
    sync(target.parent)


@contextmanager
def syncing(descriptor: int) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the size of each write. The disk then works while the file is made."""
    pending, running = 0, None

    def wrote(count: int) -> None:
        nonlocal pending, running
        pending += count
        if pending >= _SYNC_BYTES and (running is None or running.done()):
            finish(running)
            pending, running = 0, pool.submit(os.fsync, descriptor)

    def finish(job: Future[None] | None) -> None:
        # Linux reports a failed write to one fsync only, so no result may be dropped.
        if job is not None:
            job.result()

    with ThreadPoolExecutor(1) as pool:
        yield wrote
        finish(running)


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yield a hidden file to write, which then takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with _writing(path):
            yield partial
            rename_durably(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with written_whole(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_array(path: Path, array: "np.ndarray") -> None:
    """A `.npy` file. `np.save` reports a full disk only as two counts of bytes."""
    from numpy.lib import format as npy

    array = array if array.flags.c_contiguous else array.copy()
    with _writing(path), path.open("wb") as file:
        npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
        file.write(array.reshape(-1).view("u1").data)


@contextmanager
def locked(folder: Path, *, wait: bool, shared: bool = False) -> Iterator[None]:
    """Lock a folder until the block or the process ends.

    The lock is on the folder itself. `filelock` needs a lock file, which the holder could not remove along
    with the folder without letting a second process in.

    Raises BlockingIOError if another process holds it, and FileNotFoundError if that one removed the folder.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        if not os.path.samestat(os.fstat(descriptor), folder.stat()):
            raise FileNotFoundError(folder)
        yield
    finally:
        os.close(descriptor)


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mlx-assay", name)
