"""Where a checkpoint's files are: a folder here, or a Hub repo."""

from pathlib import Path
from typing import Protocol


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


def read_range(path: Path, start: int, stop: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


class FolderSource:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.id = str(self.folder)
        self.revision: str | None = None
        entries = [*self.folder.iterdir(), *self.folder.glob("additional_chat_templates/*")]
        self.files = {
            entry.relative_to(self.folder).as_posix(): entry.stat().st_size
            for entry in sorted(entries)
            if entry.is_file()
        }

    def path(self, name: str) -> Path:
        return self.folder / name

    def read(self, name: str, start: int, stop: int) -> bytes:
        return read_range(self.path(name), start, stop)

    def is_local(self, name: str) -> bool:
        return True

    def version(self, name: str) -> str:
        status = self.path(name).stat()
        return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
