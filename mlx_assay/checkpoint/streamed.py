"""A Hub repo that is larger than the disk: its weight files are fetched in turn, and deleted after use."""

import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants

from mlx_assay.checkpoint.hub import HubSource
from mlx_assay.checkpoint.source import Source, open_source
from mlx_assay.disk import locked
from mlx_assay.errors import DownloadFailed, InputError

# A layer often begins in one file and ends in the next.
FILES_KEPT = 2
_WEIGHT_SUFFIXES = (".safetensors", ".bin")


class StreamedSource(HubSource):
    """It reads a file that is in the user's cache from there, and never deletes one."""

    def __init__(self, repo: str, revision: str | None, scratch: Path) -> None:
        super().__init__(repo, revision)
        self._scratch = scratch
        self._copies: dict[str, Path] = {}
        """The one that was used longest ago comes first."""
        self._fetching = threading.Lock()

    def path(self, name: str) -> Path:
        if not name.endswith(_WEIGHT_SUFFIXES):
            return super().path(name)
        with self._fetching:
            if name in self._copies:
                self._copies[name] = self._copies.pop(name)
            elif cached := self._cached(name):
                return cached
            else:
                if len(self._copies) == FILES_KEPT:
                    self._copies.pop(next(iter(self._copies))).unlink()
                self._copies[name] = self._fetch(name)
            return self._copies[name]

    def _fetch(self, name: str) -> Path:
        try:
            return self.download(name, self._scratch)
        except InputError as error:
            raise DownloadFailed(error) from None


@contextmanager
def streamed_source(source: str | Path, revision: str | None) -> Iterator[Source]:
    """A source to give to `open_checkpoint`. A local folder has nothing to fetch, and is opened as usual."""
    opened = open_source(source, revision)
    if not isinstance(opened, HubSource):
        yield opened
        return
    with _scratch_folder() as scratch:
        yield StreamedSource(opened.id, opened.revision, scratch)


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """A folder that is locked while in use, so that the next run can delete what a killed one left."""
    root = Path(constants.HF_ASSETS_CACHE) / "mlx-assay" / "streamed"
    root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with locked(root, wait=True):
            for other in root.iterdir():
                with suppress(OSError), locked(other, wait=False):
                    shutil.rmtree(other)
            folder = Path(tempfile.mkdtemp(dir=root))
            stack.enter_context(locked(folder, wait=True))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder
