"""A Hub repo at one commit, whose files are downloaded as they are needed."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from mlx_assay.checkpoint.source import FolderSource, read_range
from mlx_assay.errors import InputError
from mlx_assay.progress import format_bytes, notice

_UNREACHABLE = (httpx2.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)
_ANNOUNCED_BYTES = 50_000_000


class HubSource:
    def __init__(self, repo: str, revision: str | None) -> None:
        self.id = repo
        self._paths: dict[str, Path] = {}
        self._locks: dict[str, threading.Lock] = {}
        with self._explained():
            self._commit = hub.HfApi().resolve_revision(repo, revision=revision).resolved
            self.revision: str | None = self._commit
            self.files = self._list_files()
        for name in self.files:
            if name.startswith("/") or ".." in PurePosixPath(name.replace("\\", "/")).parts:
                raise InputError(f"{repo} lists {name}, which points outside the repo. Use another copy.")

    def path(self, name: str) -> Path:
        with self._locks.setdefault(name, threading.Lock()):
            if name not in self._paths:
                self._paths[name] = self._cached(name) or self._download_to_cache(name)
        return self._paths[name]

    def read(self, name: str, start: int, stop: int) -> bytes:
        stop = min(stop, self.files[name])
        if start >= stop:
            return b""
        if cached := self._cached(name):
            return read_range(cached, start, stop)
        url = hub.hf_hub_url(self.id, name, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with self._explained(), http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            # A mirror may ignore the range, and answer with the whole file.
            if response.status_code == httpx2.codes.PARTIAL_CONTENT or start == 0:
                return next(response.iter_bytes(stop - start), b"")
        return read_range(self.path(name), start, stop)

    def is_local(self, name: str) -> bool:
        return self._cached(name) is not None

    def version(self, name: str) -> str:
        return f"{self._commit}/{name}"

    def download(self, name: str, local_dir: Path | None = None) -> Path:
        """Fetch a file into `local_dir`, or else into the cache, and hold it against the Hub's hash."""
        if self.files[name] >= _ANNOUNCED_BYTES:
            notice(f"Downloading {name} ({format_bytes(self.files[name])})")
        with self._explained():
            listed = self._listing[name]
            path = Path(hub.hf_hub_download(self.id, name, revision=self._commit, local_dir=local_dir))
        # The Hub gives a sha256 for large files, and Git's hash for the others.
        digest = hashlib.sha256() if listed.lfs else hashlib.sha1(b"blob %d\0" % listed.size)
        with path.open("rb") as file:
            found = hashlib.file_digest(file, lambda: digest).hexdigest()
        if found != (listed.lfs.sha256 if listed.lfs else listed.blob_id):
            path.resolve().unlink()
            path.unlink(missing_ok=True)
            raise InputError(
                f"{name} from {self.id} does not match the Hub's hash, and was deleted. Try again."
            )
        return path

    def _list_files(self) -> dict[str, int]:
        if not constants.is_offline_mode():
            with suppress(errors.CachedRepoTreeNotFoundError):
                return {
                    file.path: file.size for file in hub.get_cached_repo_tree(self.id, revision=self._commit)
                }
            with suppress(*_UNREACHABLE):
                return {name: file.size for name, file in self._listing.items()}
        if (config := self._cached("config.json") or self._cached("adapter_config.json")) is None:
            raise errors.LocalEntryNotFoundError(self.id)
        notice(f"Offline: using the files of {self.id} that are in the cache")
        return FolderSource(config.parent).files

    @cached_property
    def _listing(self) -> dict[str, RepoFile]:
        tree = hub.HfApi().list_repo_tree(self.id, revision=self._commit, recursive=True)
        return {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}

    def _cached(self, name: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.id, name, revision=self._commit)
        return Path(found) if isinstance(found, str) and not self._unchecked_mark(name).exists() else None

    def _download_to_cache(self, name: str) -> Path:
        """The mark outlives a kill between the download and its check, so the next run checks the file."""
        mark = self._unchecked_mark(name)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
        path = self.download(name)
        mark.unlink(missing_ok=True)
        return path

    def _unchecked_mark(self, name: str) -> Path:
        key = hashlib.sha256(f"{constants.HF_HUB_CACHE}/{self.id}/{self.version(name)}".encode())
        return Path(constants.HF_ASSETS_CACHE, "mlx-assay", "unchecked", key.hexdigest())

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise InputError(
                f"{self.id} is gated. Accept its terms on the Hub, then run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise InputError(f"{self.id} has no such revision. Check --revision.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InputError(
                f"{self.id} is neither a folder nor a Hub repo that you can read. "
                "Check the spelling, or run `hf auth login` if it is private."
            ) from None
        except errors.HfHubHTTPError as error:
            raise InputError(
                f"The Hub answered {error.response.status_code} for {self.id}. "
                "Check the spelling and your access, or try again later."
            ) from None
        except (*_UNREACHABLE, errors.RevisionResolutionError):
            raise InputError(
                f"Cannot reach the Hub for {self.id}. Check the network and HF_HUB_OFFLINE, or give a folder."
            ) from None
