"""A Hub repo at one commit, whose files are downloaded as they are needed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from mlx_assay.errors import InputError


class HubSource:
    def __init__(self, repo: str, revision: str | None) -> None:
        self.id = repo
        api = hub.HfApi()
        with self._explained():
            self.revision: str | None = api.model_info(repo, revision=revision).sha
            tree = api.list_repo_tree(repo, revision=self.revision, recursive=True)
            self.files = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        self._paths: dict[str, Path] = {}
        self._downloading = threading.Lock()

    def path(self, name: str) -> Path:
        if name not in self._paths:
            with self._downloading, self._explained():
                self._paths[name] = Path(hub.hf_hub_download(self.id, name, revision=self.revision))
        return self._paths[name]

    def read_start(self, name: str, length: int) -> bytes:
        cached = hub.try_to_load_from_cache(self.id, name, revision=self.revision)
        if isinstance(cached, str):
            with Path(cached).open("rb") as file:
                return file.read(length)
        url = hub.hf_hub_url(self.id, name, revision=self.revision)
        headers = {**build_hf_headers(), "Range": f"bytes=0-{length - 1}"}
        with self._explained(), get_session().stream("GET", url, headers=headers) as response:
            hf_raise_for_status(response)
            # A server may ignore the range, so stop reading after the first block.
            return next(response.iter_bytes(length), b"")

    def version(self, name: str) -> str:
        return f"{self.revision}/{name}"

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
        except (httpx2.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError):
            raise InputError(
                f"Cannot reach the Hub for {self.id}. Check the network, or give a local folder."
            ) from None
