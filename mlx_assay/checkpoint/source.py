"""Where a checkpoint's files are: a folder here, or a Hub repo."""

import os
import re
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote

from mlx_assay.disk import user_path
from mlx_assay.errors import InputError

_HUB_ID = r"\w[\w.-]*(?:/\w[\w.-]*)?"
_HUB_PAGE = rf"(?P<id>{_HUB_ID})(?:/(?:tree|blob|resolve|commit)/(?P<revision>refs/pr/\d+|[^/?#]+)[^?#]*)?"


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


def open_source(source: str | Path, revision: str | None = None) -> Source:
    """A folder if one has this name, and otherwise a Hub repo, by its id or the address of its page."""
    # Unlike pathlib's, these take a name of any length: that of an adapter's base comes from its config.
    path = str(user_path(source)) if str(source) else ""
    if os.path.isdir(path):  # noqa: PTH112
        if revision:
            raise InputError(f"--revision applies to Hub repos, and {source} is a folder. Leave it out.")
        return FolderSource(Path(path))
    if path.lower().endswith(".gguf"):
        raise InputError(f"{source} is a GGUF file. Convert the Hugging Face model that it was made from.")
    if os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{source} is a file. Give the folder that holds config.json and the weights.")
    named = None if isinstance(source, Path) else _parse_hub_name(source.strip())
    if named is None:
        raise InputError(
            f"{source} is neither a folder nor a Hub id such as microsoft/Phi-3.5-mini-instruct."
        )
    from mlx_assay.checkpoint.hub import HubSource

    return HubSource(named[0], revision or named[1])


def _parse_hub_name(text: str) -> tuple[str, str | None] | None:
    """The id and the revision. An address only names a repo: requests go to the configured endpoint."""
    if page := re.fullmatch(
        rf"(?i:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://){_HUB_PAGE}/?(?:[?#].*)?", text
    ):
        return page["id"], page["revision"] and unquote(page["revision"])
    return (text, None) if re.fullmatch(_HUB_ID, text) else None
