"""Open the folder or Hub repo that a user named. The Hub client is imported only for a Hub repo."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from mlx_assay.checkpoint.source import FolderSource, Source
from mlx_assay.disk import locked, remove_tree, user_path
from mlx_assay.errors import InputError

_HUB_ID = r"\w[\w.-]*(?:/\w[\w.-]*)?"
_HUB_PAGE = rf"(?P<id>{_HUB_ID})(?:/(?:tree|blob|resolve|commit)/(?P<revision>refs/pr/\d+|[^/?#]+)[^?#]*)?"


@contextmanager
def streamed_source(source: str | Path, revision: str | None) -> Iterator[Source]:
    """Open a Hub repo so that its weight files are not kept on disk. A local folder is opened as usual."""
    opened = open_source(source, revision)
    if isinstance(opened, FolderSource):
        yield opened
        return
    from mlx_assay.checkpoint.hub import StreamedSource

    with _scratch_folder() as scratch:
        yield StreamedSource(opened.id, opened.revision, scratch)


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """A folder that is locked while in use, so that the next run can delete what a killed one left."""
    from huggingface_hub import constants

    root = Path(constants.HF_ASSETS_CACHE) / "mlx-assay" / "streamed"
    root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with locked(root, wait=True):
            for other in list(filter(Path.is_dir, root.iterdir())):
                with suppress(OSError), locked(other, wait=False):
                    remove_tree(other)
            folder = Path(tempfile.mkdtemp(dir=root))
            stack.enter_context(locked(folder, wait=True))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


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
    named = None if isinstance(source, Path) else parse_hub_name(source.strip())
    if named is None:
        raise InputError(
            f"{source} is neither a folder nor a Hub id such as microsoft/Phi-3.5-mini-instruct."
        )
    from mlx_assay.checkpoint.hub import HubSource

    return HubSource(named[0], revision or named[1])


def parse_hub_name(text: str) -> tuple[str, str | None] | None:
    """The repo id and revision in an id or a page's address. Requests still go to the configured endpoint.

    The Hub client's `parse_hf_uri` refuses addresses that people paste: with `www.`, of a commit's page,
    and of a repo with no owner.
    """
    if page := re.fullmatch(
        rf"(?i:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://){_HUB_PAGE}/?(?:[?#].*)?", text
    ):
        return page["id"], page["revision"] and unquote(page["revision"])
    return (text, None) if re.fullmatch(_HUB_ID, text) else None
