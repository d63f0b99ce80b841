"""Where a checkpoint's files are: a folder here, or a Hub repo."""

import re
from pathlib import Path
from typing import Protocol

from mlx_assay.errors import InputError


class Source(Protocol):
    id: str
    """The Hub id, or the folder's absolute path."""
    revision: str | None
    """The commit of a Hub repo; None for a folder."""
    files: dict[str, int]
    """Sizes by relative POSIX path."""

    def path(self, name: str) -> Path:
        """The file on this machine, downloaded first if need be."""

    def read_start(self, name: str, length: int) -> bytes:
        """The first bytes of a file, without downloading the rest."""

    def version(self, name: str) -> str:
        """A string that changes whenever the file does."""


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

    def read_start(self, name: str, length: int) -> bytes:
        with self.path(name).open("rb") as file:
            return file.read(length)

    def version(self, name: str) -> str:
        status = self.path(name).stat()
        return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def open_source(source: str | Path, revision: str | None = None) -> Source:
    """A folder if one has this name, and otherwise a Hub repo."""
    path = Path(source).expanduser()
    if path.is_dir():
        if revision:
            raise InputError(f"--revision applies to Hub repos, and {source} is a folder. Leave it out.")
        return FolderSource(path)
    if path.exists():
        raise InputError(f"{source} is a file. Give the folder that holds config.json and the weights.")
    if isinstance(source, Path) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise InputError(
            f"{source} is neither a folder nor a Hub id such as microsoft/Phi-3.5-mini-instruct."
        )
    from mlx_assay.checkpoint.hub import HubSource

    return HubSource(source, revision)
