"""Open the folder or Hub repo that a user named. The Hub client is imported only for a Hub repo."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from mlx_assay.checkpoint.companions import is_companion, is_licence, is_vocabulary
from mlx_assay.checkpoint.source import FolderSource, Source
from mlx_assay.disk import locked, remove_tree, user_path
from mlx_assay.errors import InputError

_CONFIGS = ("config.json", "adapter_config.json")
_LISTED = 8
_HUB_ID = r"\w[\w.-]*(?:/\w[\w.-]*)?"
_HUB_PAGE = rf"(?P<id>{_HUB_ID})(?:/(?:tree|blob|resolve|commit)/(?P<revision>refs/pr/\d+|[^/?#]+)[^?#]*)?"


@contextmanager
def streamed_source(source: str | Path, revision: str | None) -> Iterator[Source]:
    """Open a Hub repo so that its weight files are not kept on disk. A local folder is opened as usual."""
    opened = open_source(source, revision)
    repo = opened.repo if isinstance(opened, Subfolder) else opened
    if isinstance(repo, FolderSource):
        yield opened
        return
    from mlx_assay.checkpoint.hub import StreamedSource

    with _scratch_folder() as scratch:
        streamed = StreamedSource(repo.id, repo.revision, scratch)
        yield Subfolder(streamed, opened.folder) if isinstance(opened, Subfolder) else streamed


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
    name, folder = _split_subfolder(str(source).strip())
    named = None if isinstance(source, Path) else parse_hub_name(name)
    if named is None:
        raise InputError(
            f"{source} is neither a folder nor a Hub id such as microsoft/Phi-3.5-mini-instruct."
        )
    from mlx_assay.checkpoint.hub import HubSource

    repo = HubSource(named[0], revision or named[1])
    return Subfolder(repo, folder) if folder else repo


def _split_subfolder(text: str) -> tuple[str, str]:
    """`owner/repo/folder`, or the address of a folder's or a file's page, as the repo and the folder."""
    if page := re.fullmatch(r".*?/(tree|blob|resolve)/(?:refs/pr/\d+|[^/?#]+)/([^?#]*).*", text):
        path = unquote(page[2]).strip("/")
        return text, path if page[1] == "tree" else path.rpartition("/")[0]
    named = re.fullmatch(r"(\w[\w.-]*)(/\w[\w.-]*)/(\w.*?)/?", text)
    # A mistyped path, or an address with no scheme, is no owner's name.
    if named and "." not in named[1] and not os.path.exists(named[1]):  # noqa: PTH110
        return named[1] + named[2], named[3]
    return text, ""


def model_inside(source: Source) -> Source:
    """The source, or its one subfolder that holds a model if it holds none itself."""
    if source.files.keys() & {*_CONFIGS, "model_index.json"}:
        return source
    if isinstance(source, FolderSource):
        found = (
            file
            for depth in ("*", "*/*")
            for name in _CONFIGS
            for file in source.folder.glob(f"{depth}/{name}")
        )
        paths = [file.relative_to(source.folder).as_posix() for file in found]
    else:
        paths = [name for name in source.files if name.rpartition("/")[2] in _CONFIGS]
    folders = sorted({path.rpartition("/")[0] for path in paths if "/." not in f"/{path}"})
    folders = [folder for folder in folders if not any(folder.startswith(f"{other}/") for other in folders)]
    if len(folders) > 1:
        listed = ", ".join(folders[:_LISTED]) + (" and more" if len(folders) > _LISTED else "")
        raise InputError(
            f"{source.id} holds several models: {listed}. Give one, as in {source.id}/{folders[-1]}."
        )
    if not folders:
        return source
    if not isinstance(source, FolderSource):
        return Subfolder(source, folders[0])
    alone = FolderSource(source.folder / folders[0])
    if _has_tokenizer(alone.files) or not _has_tokenizer(source.files):
        return alone
    shared = Subfolder(FolderSource(source.folder, folders[0]), folders[0])
    # The subfolder's own path would open the model again without its tokenizer.
    shared.id = source.id
    return shared


def _has_tokenizer(names: Iterable[str]) -> bool:
    return any(name == "tokenizer.json" or is_vocabulary(name) for name in names)


class Subfolder:
    """A folder of a repo. It takes the repo's licence, and its tokenizer too if it has none of its own."""

    def __init__(self, repo: Source, folder: str) -> None:
        self.repo, self.folder = repo, folder
        self.id, self.revision = f"{repo.id}/{folder}", repo.revision
        own = {name.removeprefix(f"{folder}/"): name for name in repo.files if name.startswith(f"{folder}/")}
        if not own:
            raise InputError(f"{repo.id} has no folder {folder}. Check the spelling.")
        has_tokenizer = _has_tokenizer(own)
        shared = [name for name in repo.files if is_companion(name) and name != "generation_config.json"]
        self._names = {name: name for name in shared if is_licence(name) or not has_tokenizer} | own
        self.files = {name: repo.files[path] for name, path in self._names.items()}

    def path(self, name: str) -> Path:
        path = self.repo.path(self._names[name])
        self.files[name] = self.repo.files[self._names[name]]
        return path

    def read(self, name: str, start: int, stop: int) -> bytes:
        part = self.repo.read(self._names[name], start, stop)
        self.files[name] = self.repo.files[self._names[name]]
        return part

    def is_local(self, name: str) -> bool:
        return self.repo.is_local(self._names[name])

    def version(self, name: str) -> str:
        return self.repo.version(self._names[name])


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
