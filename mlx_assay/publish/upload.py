"""Make a repo hold a set of files, in one commit or in none."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoFile

from mlx_assay.errors import CheckFailed
from mlx_assay.log import notice
from mlx_assay.publish.repo import Remote, retried
from mlx_assay.units import format_bytes


@dataclass(frozen=True)
class File:
    content: Path | bytes
    """Weights stay on disk. Other files are read once, so that what was checked is what is sent."""
    sha256: str
    size: int

    @classmethod
    def of(cls, content: bytes) -> "File":
        return cls(content, hashlib.sha256(content).hexdigest(), len(content))

    def read(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else self.content.read_bytes()

    def equals(self, remote: RepoFile | None) -> bool:
        if remote is None or remote.size != self.size:
            return False
        if remote.lfs:
            return remote.lfs.sha256 == self.sha256
        algorithm = "sha256" if len(remote.blob_id) == 64 else "sha1"
        return hashlib.new(algorithm, b"blob %d\0%b" % (self.size, self.read())).hexdigest() == remote.blob_id


@dataclass(frozen=True)
class Upload:
    repo: str
    files: Mapping[str, File]
    message: str
    public: bool
    pull_request: bool
    deleted: set[str] = field(default_factory=set)
    """The deleted files, collected over all attempts. A retry cannot see what an earlier one deleted."""

    def send(self) -> tuple[str, str]:
        """Upload and check the files. Returns the commit that holds them, and the page to visit."""
        commit, url = retried(self._commit, f"uploading to {self.repo}")
        changed, stale = retried(
            lambda: self._differences(Remote(self.repo, commit)), f"checking {self.repo}"
        )
        if wrong := changed + stale:
            raise CheckFailed(
                f"{self.repo} differs from what was sent, in {', '.join(wrong)}. Publish again."
            )
        if not self.pull_request:
            retried(self._set_visibility, f"setting who can see {self.repo}")
        return commit, url

    def _commit(self) -> tuple[str, str]:
        """Each try starts from what the repo holds, so a commit whose reply was lost is not made twice."""
        api = hub.HfApi()
        try:
            head = api.model_info(self.repo).sha
        except errors.RepositoryNotFoundError:
            api.create_repo(self.repo, private=not self.public, exist_ok=True)
            head = api.model_info(self.repo).sha
        page = f"{api.endpoint}/{self.repo}"
        remote = Remote(self.repo, head)
        # Verifying may have taken hours since the repo was first read.
        remote.refuse_other_model()
        changed, stale = self._differences(remote)
        self.deleted.update(stale)
        remote.warn_of_strays(self.files)
        if head and not changed and not stale:
            notice(f"{self.repo} holds these files already")
            return head, page
        if self.pull_request and (found := self._open_pull_request()):
            return found
        size = format_bytes(sum(self.files[name].size for name in changed))
        notice(f"Uploading {len(changed)} files ({size}) to {self.repo}")
        if stale:
            notice(f"Deleting the earlier model's {', '.join(stale)}")
        operations: list[hub.CommitOperation] = [*self._upload_blobs(changed)]
        operations += map(hub.CommitOperationDelete, stale)
        made = api.create_commit(
            self.repo,
            operations,
            commit_message=self.message,
            parent_commit=head,
            create_pr=self.pull_request,
        )
        return made.oid, made.pr_url or page

    def _upload_blobs(self, names: list[str]) -> list[hub.CommitOperationAdd]:
        additions = [hub.CommitOperationAdd(name, self.files[name].content) for name in names]
        hub.HfApi().preupload_lfs_files(self.repo, additions, create_pr=self.pull_request, free_memory=False)
        for name, addition in zip(names, additions, strict=True):
            if addition.upload_info.sha256.hex() != self.files[name].sha256:
                raise CheckFailed(f"{name} changed after it was checked, so nothing was committed.")
        return additions

    def _differences(self, remote: Remote) -> tuple[list[str], list[str]]:
        """The files that the commit lacks or holds otherwise, and those that it should not hold."""
        changed = [name for name, file in self.files.items() if not file.equals(remote.files.get(name))]
        return changed, remote.stale(self.files)

    def _open_pull_request(self) -> tuple[str, str] | None:
        api = hub.HfApi()
        for found in api.get_repo_discussions(
            self.repo, discussion_type="pull_request", discussion_status="open"
        ):
            if found.title == self.message:
                commit = api.model_info(self.repo, revision=found.git_reference).sha
                if commit and self._differences(Remote(self.repo, commit)) == ([], []):
                    notice(f"Pull request {found.num} holds these files already")
                    return commit, found.url
        return None

    def _set_visibility(self) -> None:
        api = hub.HfApi()
        private = api.model_info(self.repo).private
        if private and self.public:
            api.update_repo_settings(self.repo, private=False)
        elif private is False and not self.public:
            notice(f"Note: {self.repo} was public already, and stays so.")
