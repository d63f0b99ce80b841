"""The file system: paths as users give them, files that are whole or absent, locks, and the user's cache."""

import errno
import fcntl
import hashlib
import os
import shutil
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_assay.errors import InputError

if TYPE_CHECKING:
    import numpy as np

# Small enough that little is left to wait for at the end, and large enough that the disk gets long writes.
_SYNC_BYTES = 1 << 24
# How a volume says that it has no such request. ENOTSUP and EOPNOTSUPP differ on macOS.
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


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


def is_metadata(name: str) -> bool:
    """Whether macOS made this file for itself: Finder's `.DS_Store`, or the `._x` that holds x's attributes.

    The latter appears on exFAT, on shares and in archives, and is moved and deleted along with x.
    """
    return any(part == ".DS_Store" or part.startswith("._") for part in name.split("/"))


def folded(name: str) -> str:
    """Equal for two names that are one file on a Mac, whose disks ignore letter case and Unicode's forms."""
    return unicodedata.normalize("NFD", name).casefold()


def is_within(path: Path, folder: Path) -> bool:
    """Whether `path` is `folder` or lies in it. On a Mac, `resolve()` keeps the case that was typed."""
    path = path.resolve()
    return folder.exists() and any(up.exists() and up.samefile(folder) for up in (path, *path.parents))


def remove_tree(folder: Path) -> None:
    """A first pass may fail on macOS: `._x` vanishes with x, and Finder adds `.DS_Store` meanwhile."""
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.lexists(folder):
        shutil.rmtree(folder)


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


def _flush(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk, so that it survives a power cut."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _flush(descriptor)
            if sys.platform == "darwin":
                # On macOS, fsync stops at the drive's own cache. Network volumes do not have this request.
                with suppress(OSError):
                    fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Shares refuse this for a folder in several ways.
        if not (error.errno in (errno.EACCES, errno.EBADF, errno.EISDIR, errno.EPERM) and path.is_dir()):
            raise


def rename_durably(path: Path, target: Path) -> None:
    """Rename a file or a folder. After a power cut, `target` is either what it was, or whole.

    A folder may take the place of one that is empty but for macOS's own files.
    """
    for entry in (*path.rglob("*"), path):
        if entry == path or not is_metadata(entry.name):
            sync(entry)
    if path.is_dir() and target.is_dir():
        # A share renames no folder onto another, even an empty one.
        for entry in list(target.iterdir()):
            if is_metadata(entry.name):
                entry.unlink(missing_ok=True)
        target.rmdir()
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
            pending, running = 0, pool.submit(_flush, descriptor)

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
def locked(path: Path, *, wait: bool, shared: bool = False) -> Iterator[None]:
    """Lock a name until the block or the process ends. Nothing need have that name yet.

    The lock is a file beside it, which the last holder removes. Apple's SMB client locks only regular files,
    and a share neither renames nor deletes a folder that holds an open one. `filelock.FileLock` has no
    shared locks. On a volume with no locks, a local file keeps this machine's processes apart.

    Raises BlockingIOError if another process holds it.
    """
    beside = path.with_name(f"{path.name}.lock")
    key = hashlib.sha256(os.fsencode(folded(str(beside.resolve())))).hexdigest()[:32]
    local = Path(tempfile.gettempdir(), f"mlx-assay-{os.getuid()}-{key}.lock")
    with ExitStack() as stack:
        for file in (beside, local):
            try:
                stack.enter_context(_lock_file(file, wait, shared))
                break
            except OSError as error:
                if error.errno not in (errno.ENOLCK, *_UNSUPPORTED):
                    raise
                file.unlink(missing_ok=True)
        yield


@contextmanager
def _lock_file(file: Path, wait: bool, shared: bool) -> Iterator[None]:
    mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
    while True:
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with ExitStack() as attempt:
            attempt.callback(os.close, descriptor)
            fcntl.flock(descriptor, mode)
            # The last holder may have removed the file since it was opened, and then it locks nothing.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), file.stat()):
                    attempt.pop_all()
                    break
    try:
        yield
    finally:
        if not shared:
            with suppress(OSError):
                file.unlink()
        os.close(descriptor)
        if shared:
            # SMB cannot make a shared lock exclusive, so whether others hold it is asked afresh.
            with suppress(OSError), _lock_file(file, wait=False, shared=False):
                pass


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mlx-assay", name)
