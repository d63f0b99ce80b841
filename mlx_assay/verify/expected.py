"""PyTorch's results, kept on disk by source and probe, so that a second folder costs no second pass."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlx_assay import __version__
from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.text import json_sha256
from mlx_assay.disk import cache_folder
from mlx_assay.errors import InputError
from mlx_assay.verify.probes import Probe

FORMAT = 1
_BOUND_VARIABLE, _DEFAULT_GB = "MLX_ASSAY_CACHE_GB", 4
_ABANDONED_SECONDS = 86400


class Arrays:
    """Named arrays in a folder. Each is mapped only while it is in use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, name: str) -> bool:
        return (self.folder / f"{name}.npy").exists()

    def __getitem__(self, name: str) -> np.ndarray:
        return np.load(self.folder / f"{name}.npy", mmap_mode="r")

    def __setitem__(self, name: str, array: np.ndarray) -> None:
        np.save(self.folder / f"{name}.npy", array)


class Request(NamedTuple):
    """A probe's outputs are stored under their own names, such as `logits`."""

    probe: Probe
    blocks: bool = False
    """Also store each block's input and output, as `layer.0.in` or `tower.3.out`."""
    inside: str = ""
    """Also store those of each module in this block, as `inside.mlp.in`."""
    greedy: int = 0
    """Store only this many further tokens, as `ids`."""


class Expected:
    def __init__(self, source: Checkpoint, root: Path, trust_remote_code: bool) -> None:
        self._source, self._root, self._trusted = source, root, trust_remote_code
        self._key = [FORMAT, __version__, version("torch"), version("transformers"), source.fingerprint()]

    def get(self, requests: Sequence[Request]) -> list[Arrays]:
        entries = [self._entry(request) for request in requests]
        if missing := {e: request for e, request in zip(entries, requests, strict=True) if not e.is_dir()}:
            from mlx_assay.verify.recorder import record

            with tempfile.TemporaryDirectory(dir=self._root, prefix=".") as partial:
                for entry in missing:
                    Path(partial, entry.name).mkdir()
                wanted = [(request, Arrays(Path(partial, entry.name))) for entry, request in missing.items()]
                try:
                    record(self._source, wanted, trust_remote_code=self._trusted)
                except (InputError, OSError):
                    raise
                except Exception as error:  # transformers and a checkpoint's own code may raise anything.
                    cause = f"{type(error).__name__}: {str(error).strip()[:300]}"
                    raise InputError(
                        f"PyTorch cannot run the source ({cause}). Check that transformers opens it."
                    ) from error
                for entry in missing:
                    with suppress(OSError):  # Another process has stored the same.
                        Path(partial, entry.name).rename(entry)
        for entry in entries:
            os.utime(entry)
        return [Arrays(entry) for entry in entries]

    def _entry(self, request: Request) -> Path:
        return self._root / json_sha256([*self._key, request.probe.digest(), *request[1:]])[:32]


@contextmanager
def reference_cache() -> Iterator[Path]:
    """The cache's folder. On leaving, the entries that were used longest ago go until it fits its bound."""
    try:
        bound = float(os.environ.get(_BOUND_VARIABLE) or _DEFAULT_GB) * 1e9
    except ValueError:
        raise InputError(f"{_BOUND_VARIABLE} must be a number of gigabytes, such as 4.") from None
    root = cache_folder("reference")
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    if not os.access(root, os.W_OK):
        with tempfile.TemporaryDirectory(prefix="mlx-assay-") as temporary:
            yield Path(temporary)
        return
    try:
        yield root
    finally:
        with suppress(FileNotFoundError):  # Another process is trimming too.
            _trim(root, bound)


def _trim(root: Path, bound: float) -> None:
    for entry in sorted(root.iterdir(), key=lambda entry: -entry.stat().st_mtime):
        if entry.name.startswith("."):
            surplus = time.time() - entry.stat().st_mtime > _ABANDONED_SECONDS
        else:
            bound -= sum(file.stat().st_size for file in entry.glob("*.npy"))
            surplus = bound < 0
        if surplus:
            # Renamed first, so that a kill leaves no entry that lacks some of its arrays.
            shutil.rmtree(entry.rename(entry.with_name(f".{entry.name.lstrip('.')}")), ignore_errors=True)
