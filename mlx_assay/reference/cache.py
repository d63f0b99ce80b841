"""The reference's results on disk, so that a second folder of one source costs no second pass."""

import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from mlx_assay.checkpoint.formats.mapped import map_npy
from mlx_assay.disk import cache_folder, is_out_of_room, locked, remove_tree, write_array
from mlx_assay.errors import InputError
from mlx_assay.macos import allow_open_files

FROM_GPU = "gpu-"
"""The start of the key of what a GPU computed. The CPU never takes such an entry for its own."""
_CHECKSUMS = "checksums.json"
_BOUND_VARIABLE, _DEFAULT_GB = "MLX_ASSAY_CACHE_GB", 4
# A draft is locked a moment after it is made.
_ABANDONED_SECONDS = 60


class Arrays:
    """Named arrays in a folder. Each is mapped only while it is in use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, name: str) -> bool:
        return (self.folder / f"{name}.npy").exists()

    def __getitem__(self, name: str) -> np.ndarray:
        return map_npy(self.folder / f"{name}.npy")

    def __setitem__(self, name: str, array: np.ndarray) -> None:
        write_array(self.folder / f"{name}.npy", array)


class ReferenceCache:
    """The cache as one run sees it. An entry that the run uses is checked first, and locked until it ends."""

    def __init__(self, root: Path, locks: ExitStack) -> None:
        self._root, self._locks = root, locks
        self._held: dict[str, Arrays] = {}

    def get(self, key: str) -> Arrays | None:
        """None if the entry is absent, or is not as it was written."""
        entry = self._root / key
        with suppress(OSError, ValueError), ExitStack() as lock:
            if key not in self._held:
                lock.enter_context(locked(entry, wait=True, shared=True))
                if json.loads((entry / _CHECKSUMS).read_bytes()) == _checksums(entry, key):
                    os.utime(entry)
                    self._locks.push(lock.pop_all())
                    self._held[key] = Arrays(entry)
        return self._held.get(key)

    def draft(self) -> Arrays:
        """A place for a new entry. It goes when the run ends, unless it was stored."""
        folder = Path(tempfile.mkdtemp(dir=self._root, prefix="."))
        self._locks.enter_context(locked(folder, wait=True))
        self._locks.callback(shutil.rmtree, folder, ignore_errors=True)
        return Arrays(folder)

    def store(self, key: str, draft: Arrays) -> None:
        (draft.folder / _CHECKSUMS).write_text(json.dumps(_checksums(draft.folder, key)))
        _evict(self._root / key)
        # If another run is using an entry of this name, this run keeps to its draft.
        with suppress(OSError):
            self._locks.enter_context(locked(self._root / key, wait=True, shared=True))
            draft.folder = draft.folder.rename(self._root / key)
        self._held[key] = draft

    def disown(self, prefix: str) -> None:
        """No run reads the entries whose keys start so again. They go once no run is using them."""
        self._held = {key: arrays for key, arrays in self._held.items() if not key.startswith(prefix)}
        for checksums in self._root.glob(f"{prefix}*/{_CHECKSUMS}"):
            checksums.unlink(missing_ok=True)


def _checksums(entry: Path, key: str) -> dict[str, int]:
    """CRC-32 finds damage at several gigabytes a second. Nobody forges their own cache."""
    checksums = {}
    for path in entry.glob("[!.]*.npy"):
        checksum = zlib.crc32(key.encode())
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
        checksums[path.name] = checksum
    return checksums


@contextmanager
def reference_cache() -> Iterator[ReferenceCache]:
    """On leaving, the entries that were used longest ago go until the cache fits its bound."""
    try:
        bound = float(os.environ.get(_BOUND_VARIABLE) or _DEFAULT_GB) * 1e9
    except ValueError as error:
        raise InputError(f"{_BOUND_VARIABLE} must be a number of gigabytes, such as 4.") from error
    # Each entry in use holds a lock, and so an open file.
    allow_open_files()
    root = cache_folder("reference")
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if os.access(root, os.W_OK):
            stack.callback(_trim, root, bound)
        else:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mlx-assay-")))
        try:
            yield ReferenceCache(root, stack)
        except OSError as error:
            if not (is_out_of_room(error) and Path(error.filename or "").is_relative_to(root)):
                raise
            raise InputError(
                f"The disk has no room for the reference cache in {root} ({error.strerror}). "
                "Make room, or set XDG_CACHE_HOME to a folder on another disk."
            ) from error


def _trim(root: Path, bound: float) -> None:
    with suppress(FileNotFoundError):  # Another process is trimming too.
        for entry in sorted(filter(Path.is_dir, root.iterdir()), key=lambda entry: -entry.stat().st_mtime):
            if entry.name.startswith("."):
                surplus = time.time() - entry.stat().st_mtime > _ABANDONED_SECONDS
            else:
                bound -= sum(file.stat().st_size for file in entry.glob("[!.]*.npy"))
                surplus = bound < 0 or not (entry / _CHECKSUMS).exists()
            if surplus:
                _evict(entry)


def _evict(entry: Path) -> None:
    """Unless a run is using it. What a kill leaves of it no longer matches its checksums."""
    with suppress(OSError), locked(entry, wait=False):
        remove_tree(entry)
