"""Where a checkpoint's files are: a folder here, or a Hub repo."""

import hashlib
import re
import unicodedata
from pathlib import Path
from typing import Protocol

from mlx_assay.disk import is_metadata

DRAFT_FOLDER = "mtp"
"""Where a converted folder keeps its draft head. No stock runtime looks for the model's weights there."""

DRAFT_WEIGHTS = "mtp.safetensors"
"""Where some releases keep theirs, beside the model's weights and outside their index."""

STEP_FOLDER = r"\d{1,3}_(?:Pooling|Dense|Normalize|LogitScore)"
"""The pattern of a folder in which sentence-transformers keeps a step that follows the network."""
_SAMPLES, _SAMPLE_BYTES = 64, 1024
_HASHED_BYTES = 1 << 25
_MILLISECOND = 1_000_000


class Source(Protocol):
    id: str
    """The Hub id, or the folder's absolute path."""
    revision: str | None
    """The commit of a Hub repo; None for a folder."""
    files: dict[str, int]
    """Sizes by relative POSIX path."""

    def path(self, name: str) -> Path:
        """The file on this machine, downloaded first if need be."""

    def read(self, name: str, start: int, stop: int) -> bytes:
        """Bytes `[start, stop)` of a file, or as many as it has, without downloading the rest."""

    def is_local(self, name: str) -> bool:
        """Whether `path` would download nothing."""

    def version(self, name: str) -> str:
        """A string that changes whenever the file does."""


def is_draft_file(name: str) -> bool:
    """Whether a runtime may read this file of the draft head."""
    return re.fullmatch(rf"{DRAFT_FOLDER}/[^/.][^/]*\.(json|safetensors)", name) is not None


def read_range(path: Path, start: int, stop: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def sample_digest(path: Path) -> bytes:
    """A hash of evenly spaced runs of a file, which tells a fine-tune's weights from its base's."""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for index in range(_SAMPLES):
            file.seek(size * index // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()


class FolderSource:
    def __init__(self, folder: Path, inner: str = DRAFT_FOLDER) -> None:
        """The files of the subfolder `inner` are listed too."""
        self.folder = folder.resolve()
        self.id = str(self.folder)
        self.revision: str | None = None
        entries = [*self.folder.iterdir(), *self.folder.glob("additional_chat_templates/*")]
        entries += (self.folder / inner).glob("*")
        steps = [entry for entry in entries if re.fullmatch(STEP_FOLDER, entry.name)]
        entries += (file for step in steps for file in step.glob("*"))
        self.files = {
            self._name(entry): entry.stat().st_size
            for entry in sorted(entries)
            if not is_metadata(entry.name) and entry.is_file()
        }

    def _name(self, entry: Path) -> str:
        """HFS+ and shares list an accent apart from its letter, while an index or a config composes them."""
        listed = entry.relative_to(self.folder).as_posix()
        composed = unicodedata.normalize("NFC", listed)
        return composed if self.path(composed).exists() and entry.samefile(self.path(composed)) else listed

    def path(self, name: str) -> Path:
        return self.folder / name

    def read(self, name: str, start: int, stop: int) -> bytes:
        return read_range(self.path(name), start, stop)

    def is_local(self, name: str) -> bool:
        return True

    def version(self, name: str) -> str:
        path = self.path(name)
        status = path.stat()
        times = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
        if status.st_ctime_ns % _MILLISECOND:
            return times
        # exFAT keeps coarse times and no time of change, so a file can be replaced and keep them all.
        is_small = status.st_size <= _HASHED_BYTES
        digest = hashlib.sha256(path.read_bytes()).digest() if is_small else sample_digest(path)
        return f"{times}-{digest.hex()}"
