"""A Hub repo at one commit, whose files are downloaded as they are needed."""

import hashlib
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, http_stream_backoff

from mlx_assay.checkpoint.source import read_range
from mlx_assay.disk import is_metadata
from mlx_assay.errors import DownloadFailed, InputError
from mlx_assay.log import notice
from mlx_assay.units import format_bytes

_UNREACHABLE = (httpx2.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)
_ANNOUNCED_BYTES = 50_000_000
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

# A layer often begins in one file and ends in the next.
FILES_KEPT = 2
_WEIGHT_SUFFIXES = (".safetensors", ".bin")


def is_local_fault(error: BaseException) -> bool:
    """Xet, the default transfer, raises Python's built-in errors. Unlike the disk's, they have no errno."""
    is_network = isinstance(error, ConnectionError | TimeoutError)
    return isinstance(error, OSError) and error.errno is not None and not is_network


def transfer_cause(error: BaseException) -> str:
    """One line, without the signatures that the addresses in it carry."""
    line = re.sub(r"\?[^\s)]+", "", str(error).strip().partition("\n")[0])
    return line[:300].rstrip(".") or type(error).__name__


def _resolve(repo: str, revision: str | None) -> str:
    """The commit that `snapshot_download` would take."""
    # Asked for no revision, a mirror may name a newer commit than the `main` that it serves.
    resolve = partial(hub.HfApi().resolve_revision, repo, revision=revision or constants.DEFAULT_REVISION)
    try:
        return resolve().resolved
    except errors.RevisionNotFoundError:
        raise
    except errors.HfHubHTTPError:
        # A rate limit or an expired token does not keep anyone from what they have downloaded.
        with suppress(errors.RevisionResolutionError):
            return resolve(local_files_only=True).resolved
        raise


def _has_hash(path: Path, digests: list[str | None]) -> bool:
    """The Hub gives a sha256 for large files, and Git's hash for the others."""
    for wanted in filter(_HASH.fullmatch, filter(None, digests)):
        git = hashlib.sha1(b"blob %d\0" % path.stat().st_size)
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256" if len(wanted) == 64 else git.copy).hexdigest() == wanted:
                return True
    return False


class HubSource:
    def __init__(self, repo: str, revision: str | None) -> None:
        self.id = repo
        self._paths: dict[str, Path] = {}
        self._locks: dict[str, threading.Lock] = {}
        with self._explained():
            self._commit = _resolve(repo, revision)
            self.revision: str | None = self._commit
            self.files = {name: size for name, size in self._list_files().items() if not is_metadata(name)}
        for name in self.files:
            if name.startswith("/") or ".." in PurePosixPath(name.replace("\\", "/")).parts:
                raise InputError(f"{repo} lists {name}, which points outside the repo. Use another copy.")

    def path(self, name: str) -> Path:
        with self._locks.setdefault(name, threading.Lock()):
            if name not in self._paths:
                self._paths[name] = self._cached(name) or self._download_to_cache(name)
                # A mirror's listing may give the size of a file's LFS pointer.
                self.files[name] = self._paths[name].stat().st_size
        return self._paths[name]

    def read(self, name: str, start: int, stop: int) -> bytes:
        if start >= min(stop, self.files[name]):
            return b""
        if name not in self._paths and not self._cached(name) and (part := self._ranged(name, start, stop)):
            return part
        return read_range(self.path(name), start, stop)

    def _ranged(self, name: str, start: int, stop: int) -> bytes | None:
        """None unless the server gives exactly this range. Mirrors refuse, ignore and shorten ranges."""
        size = self.files[name]
        stop = min(stop, size)
        url = hub.hf_hub_url(self.id, name, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            suppress(httpx2.HTTPError, errors.OfflineModeIsEnabled),
            http_stream_backoff("GET", url, headers=headers, timeout=timeout, max_retries=1) as response,
        ):
            is_part = response.headers.get("Content-Range") == f"bytes {start}-{stop - 1}/{size}"
            is_whole = response.status_code == 200 and response.headers.get("Content-Length") == str(size)
            if is_part or (is_whole and start == 0):
                part = next(response.iter_bytes(stop - start), b"")
                return part if len(part) == stop - start else None
        return None

    def is_local(self, name: str) -> bool:
        return self._cached(name) is not None

    def version(self, name: str) -> str:
        return f"{self._commit}/{name}"

    def download(self, name: str, local_dir: Path | None = None) -> Path:
        """Fetch a file into `local_dir`, or else into the cache, and check it against the Hub's hash."""
        if self.files[name] >= _ANNOUNCED_BYTES:
            notice(f"Downloading {name} ({format_bytes(self.files[name])})")
        try:
            with self._explained():
                path = Path(hub.hf_hub_download(self.id, name, revision=self._commit, local_dir=local_dir))
        except (OSError, RuntimeError, errors.XetDownloadError) as error:
            if is_local_fault(error):
                raise
            raise DownloadFailed(
                f"The download of {name} from {self.id} failed: {transfer_cause(error)}. Try again. "
                "If it keeps failing, set HF_HUB_DISABLE_XET=1."
            ) from error
        if not self._is_intact(name, path):
            path.resolve().unlink()
            path.unlink(missing_ok=True)
            raise InputError(
                f"{name} from {self.id} does not match the Hub's hash, and was deleted. Try again."
            )
        return path

    def _is_intact(self, name: str, path: Path) -> bool:
        """Whether a file has the hash that the listing gives, or else the one that it was served with."""
        stated: list[str | None] = []
        with suppress(errors.HfHubHTTPError, *_UNREACHABLE, KeyError):
            listed = self._listing[name]
            stated.append(listed.lfs.sha256 if listed.lfs else listed.blob_id)
        if _has_hash(path, stated):
            return True
        # A mirror may list the hash of a file's LFS pointer, or none.
        with self._explained():
            stated.append(hub.get_hf_file_metadata(hub.hf_hub_url(self.id, name, revision=self._commit)).etag)
        return _has_hash(path, stated[-1:]) or not any(_HASH.fullmatch(digest or "") for digest in stated)

    def _list_files(self) -> dict[str, int]:
        snapshot = Path(
            constants.HF_HUB_CACHE, f"models--{self.id.replace('/', '--')}", "snapshots", self._commit
        )
        config = next(snapshot.rglob("*config.json"), None)
        if not constants.is_offline_mode():
            with suppress(errors.CachedRepoTreeNotFoundError):
                return {
                    file.path: file.size for file in hub.get_cached_repo_tree(self.id, revision=self._commit)
                }
            with suppress(*_UNREACHABLE, *([errors.HfHubHTTPError] if config else [])):
                return {name: file.size for name, file in self._listing.items()}
        if config is None:
            raise errors.LocalEntryNotFoundError(self.id)
        notice(f"Offline: using the files of {self.id} that are in the cache")
        files = (file for file in sorted(snapshot.rglob("*")) if file.is_file())
        return {file.relative_to(snapshot).as_posix(): file.stat().st_size for file in files}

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
        except errors.GatedRepoError as error:
            raise InputError(
                f"{self.id} is gated. Accept its terms on the Hub, then run `hf auth login`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise InputError(f"{self.id} has no such revision. Check --revision.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise InputError(
                f"{self.id} is neither a folder nor a Hub repo that you can read. "
                "Check the spelling, or run `hf auth login` if it is private."
            ) from error
        except errors.HfHubHTTPError as error:
            raise InputError(
                f"The Hub answered {error.response.status_code} for {self.id}. "
                "Check the spelling and your access, or try again later."
            ) from error
        except (*_UNREACHABLE, errors.RevisionResolutionError) as error:
            raise InputError(
                f"Cannot reach the Hub for {self.id}. Check the network and HF_HUB_OFFLINE, or give a folder."
            ) from error


class StreamedSource(HubSource):
    """A Hub repo that keeps only `FILES_KEPT` weight files on disk, in a scratch folder.

    A file that is already in the user's cache is read from there, and is never deleted.
    """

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
            raise DownloadFailed(error) from error
