"""The repo that we publish to: retrying requests, reading what it holds, and checking our access."""

import json
import re
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import PurePosixPath
from time import sleep
from typing import Any, TypeVar

import httpx2
import huggingface_hub as hub
import tenacity
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import (
    build_hf_headers,
    get_session,
    hf_raise_for_status,
    parse_ratelimit_headers,
    validate_repo_id,
)

from mlx_assay.checkpoint.hub import is_local_fault, transfer_cause
from mlx_assay.checkpoint.locate import parse_hub_name
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.text import MAX_TEXT_BYTES
from mlx_assay.disk import is_metadata
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.publish.names import as_config, replaced_files, weight_files

Result = TypeVar("Result")

_RETRIES = 6
_LONGEST_WAIT = 300
# By default the client waits for ever on a connection that has gone silent.
_TIMEOUT = httpx2.Timeout(300, connect=30)
# 409 and 412 mean that another commit got in first, so the repo is read again.
_TRANSIENT_STATUSES = (408, 409, 412, 429, 500, 502, 503, 504)
_CONNECTION_ERRORS = (httpx2.TransportError, ConnectionError, TimeoutError, errors.LocalEntryNotFoundError)

_LONGEST_NAME = 96
_LENGTH_BYTES = 8
_OTHER_MODEL = re.compile(
    r"(.*/)?((pytorch|tf|flax|openvino|adapter|diffusion_pytorch)_model|consolidated)[\w.-]*"
    r"\.(bin|safetensors|h5|msgpack|pth)|.*\.(gguf|ggml|onnx|tflite|mlmodel|nemo|keras|pte|llamafile)",
    re.IGNORECASE,
)
# Beside an MLX model, such a file is an extra. Without one, it is the repo's model.
_TENSORS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|npz|pb|pdparams)", re.IGNORECASE)
_TRAINER_STATE = re.compile(r"(.*/)?(training_args\.bin|(optimizer|scheduler|scaler|rng_state\w*)\.pth?)")

_NEW_TOKEN = "Make a write token at huggingface.co/settings/tokens, then run `hf auth login`."
# Someone is waiting for the access check, so it gives up after a few seconds.
_ACCESS_RETRIES = 3


class _TransientError(InputError):
    """A failure that may pass. Its message is the one to show once the retries have run out."""

    def __init__(self, what: str, doing: str, asked_wait: int = 0) -> None:
        super().__init__(f"{what} while {doing}. Run the same command again to go on from here.")
        self.what, self.asked_wait = what, min(asked_wait, _LONGEST_WAIT)


def retried(action: Callable[[], Result], doing: str, *, retries: int = _RETRIES) -> Result:
    """Call `action`, which must be safe to repeat. `doing` completes "while ..." in messages.

    The Hub client's `http_backoff` repeats one request. An upload needs the whole action repeated, because
    a commit whose reply was lost may have been made. The waits are 1, 2, 4, ... seconds, or longer if the
    Hub asks for that.
    """

    def failure(state: Any) -> _TransientError:
        return state.outcome.exception()

    backoff = tenacity.wait_exponential()
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(_TransientError),
        stop=tenacity.stop_after_attempt(1 + retries),
        wait=lambda state: max(backoff(state), failure(state).asked_wait),
        before_sleep=lambda state: notice(
            f"{failure(state).what} while {doing}. Trying again in {state.upcoming_sleep:g} s"
        ),
        sleep=sleep,
        reraise=True,
    )
    return retrying(_attempt, action, doing)


def _attempt(action: Callable[[], Result], doing: str) -> Result:
    session = get_session()
    usual, session.timeout = session.timeout, _TIMEOUT
    try:
        return action()
    except errors.OfflineModeIsEnabled as error:
        raise InputError("HF_HUB_OFFLINE is set, so the Hub cannot be reached. Unset it.") from error
    except (httpx2.HTTPError, RuntimeError, ValueError, OSError) as error:
        if (explained := _explained(error, doing)) is None:
            raise
        raise explained from error
    finally:
        session.timeout = usual


def _explained(error: Exception, doing: str) -> InputError | None:
    """Our error for one of the Hub client's. None for a failure of the local disk."""
    # The client wraps a failed upload and a refused card, and parses an error page as JSON.
    cause = error.__cause__ if type(error) in (RuntimeError, ValueError) and error.__cause__ else error
    if isinstance(cause, _CONNECTION_ERRORS):
        return _TransientError("The connection to the Hub failed", doing)
    if isinstance(cause, json.JSONDecodeError):
        return _TransientError("The Hub's answer was garbled", doing)
    if not isinstance(cause, errors.HfHubHTTPError):
        if is_local_fault(error):
            return None
        # Xet reports a damaged transfer or a failed task in this way.
        if type(cause) is RuntimeError:
            return _TransientError(f"The transfer failed ({transfer_cause(cause)})", doing)
        return InputError(f"The Hub client failed while {doing}: {transfer_cause(error)}")
    status, headers = cause.response.status_code, cause.response.headers
    if status not in _TRANSIENT_STATUSES:
        reason = str(error) if isinstance(error, ValueError) else cause.server_message or "no reason given"
        return InputError(f"The Hub answered {status} while {doing}: {' '.join(reason.split())}")
    limit, asked = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
    seconds = (
        limit.reset_in_seconds if limit and not limit.remaining else int(asked) if asked.isdecimal() else 0
    )
    return _TransientError(f"The Hub answered {status}", doing, seconds)


class OtherModel(InputError):
    def __init__(self, repo: str, reason: str) -> None:
        owner, slash, name = repo.rpartition("/")
        ending = "-2" if name.lower().endswith("-mlx") else "-mlx"
        instead = owner + slash + name[: _LONGEST_NAME - len(ending)].rstrip("-.") + ending
        super().__init__(f"{repo} {reason}, so it is left alone. Publish to another repo, such as {instead}.")


class Remote:
    """A repo at one commit. Its methods raise the Hub client's errors, for `retried` to judge."""

    def __init__(self, repo: str, commit: str | None) -> None:
        self.repo, self.commit = repo, commit
        tree = hub.HfApi().list_repo_tree(repo, revision=commit, recursive=True)
        files = (entry for entry in tree if isinstance(entry, RepoFile))
        self.files = {file.path: file for file in files if not is_metadata(file.path)}
        self._read = cache(self._start)

    @classmethod
    def at_head(cls, repo: str) -> "Remote | None":
        """None if there is no such repo, or none that this login may see."""
        try:
            return cls(repo, hub.HfApi().model_info(repo).sha)
        except errors.RepositoryNotFoundError:
            return None

    def stale(self, sent: Collection[str]) -> list[str]:
        """The earlier model's files that the new one does not overwrite."""
        others = self.files.keys() - {*sent, ".gitattributes"}
        return sorted(others & replaced_files(self.files, self._read)) if others else []

    def warn_of_strays(self, sent: Collection[str]) -> None:
        """mlx-lm loads every `model*.safetensors`, but such a file is not ours to delete."""
        for name in sorted(self.files.keys() - {*sent, *self.stale(sent)}):
            if re.fullmatch(r"model[^/]*\.safetensors", name):
                notice(f"Warning: {name} stays in {self.repo}, where mlx-lm takes it for weights. Rename it.")

    def refuse_other_model(self) -> None:
        if name := self._other_model():
            raise OtherModel(self.repo, f"holds a model that is not an MLX folder ({name})")

    def _other_model(self) -> str | None:
        if name := next(filter(_OTHER_MODEL.fullmatch, self.files), None):
            return name
        config = as_config(self._read(CONFIG)) if CONFIG in self.files else {}
        weights = weight_files(self.files, self._read)
        if weights and isinstance(config.get("quantization"), dict):
            return None
        formats = {name: self._format(name) for name in _one_of_each_set(weights)}
        for name, found in formats.items():
            # Weights that cannot be read are still someone's model, if a config describes them.
            if found != "mlx" and (found is not None or config):
                return name
        if "mlx" in formats.values():
            return None
        for name in _one_of_each_set(self.files.keys() - weights):
            is_tensors = _TENSORS.fullmatch(name) and not _TRAINER_STATE.fullmatch(name)
            if is_tensors and (PurePosixPath(name).suffix != ".safetensors" or self._is_weights(name)):
                return name
        return None

    def _is_weights(self, name: str) -> bool:
        """An MLX model in a subfolder keeps its own config, but an adapter would lose its card."""
        found = self._format(name)
        has_config = "/" in name and str(PurePosixPath(name).with_name(CONFIG)) in self.files
        return found is not None and not (found == "mlx" and has_config)

    def _format(self, name: str) -> str | None:
        """The framework that a safetensors file names, which may be none. None for any other file."""
        end = _LENGTH_BYTES + int.from_bytes(self._start(name, _LENGTH_BYTES), "little")
        if end > min(self.files[name].size, MAX_TEXT_BYTES):
            return None
        metadata = as_config(self._start(name, end)[_LENGTH_BYTES:]).get("__metadata__")
        return str(metadata.get("format")) if isinstance(metadata, dict) else ""

    def _start(self, name: str, most: int = MAX_TEXT_BYTES) -> bytes:
        """A file's first bytes. A mirror may ignore the range, and so the reading stops by itself."""
        if not (size := min(most, self.files[name].size)):
            return b""
        url = hub.hf_hub_url(self.repo, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
            if not response.is_success:
                response.read()
            hf_raise_for_status(response)
            return next(response.iter_bytes(size), b"")


def _one_of_each_set(names: Collection[str]) -> list[str]:
    """One tool wrote all the shards of a numbered set."""
    return sorted({re.sub(r"-\d+-of-", "", name): name for name in sorted(names, reverse=True)}.values())


def repo_name(text: str) -> str:
    """`owner/name` or `name`, from either of those or from the repo's address."""
    name, revision = parse_hub_name(text.strip().removesuffix("/")) or ("", None)
    try:
        validate_repo_id(name)
        if name.isascii() and revision is None:
            return name
    except errors.HFValidationError:
        pass
    raise InputError(
        f"{text!r} is not a repo name. Write OWNER/NAME in at most 96 letters, digits, '-', '_' and '.'."
    )


def check_access(*repos: str, pull_request: bool = False) -> list[str]:
    """Check that each repo can be written or created, and holds no other model. Returns their full ids."""
    names = [repo_name(repo) for repo in repos]
    if not hub.get_token():
        raise InputError("You are not logged in to the Hub. Run `hf auth login`, or set HF_TOKEN.")
    if not _has_usable_token():
        raise InputError(f"Your Hub token holds characters that no token has. {_NEW_TOKEN}")
    account = retried(_account, "checking your login", retries=_ACCESS_RETRIES)
    ids = [name if "/" in name else f"{account['name']}/{name}" for name in names]
    for repo in ids:
        retried(
            partial(_require_write, repo, account, pull_request), f"checking {repo}", retries=_ACCESS_RETRIES
        )
        retried(partial(_unclaimed, repo), f"reading {repo}", retries=_ACCESS_RETRIES)
    return ids


def readable_repo(text: str) -> Remote | None:
    """For a dry run: the repo, if it is there and can be read. One that holds another model is refused."""
    name = repo_name(text)

    def read() -> Remote | None:
        if "/" in name:
            return _unclaimed(name)
        return _unclaimed(f"{_account()['name']}/{name}") if _has_usable_token() else None

    if hub.get_token() and not _has_usable_token():
        return None
    try:
        return retried(read, f"reading {name}", retries=0)
    except OtherModel:
        raise
    except InputError:
        return None


def _has_usable_token() -> bool:
    """Whether the token is printable ASCII. The HTTP library would quote any other token in its error."""
    return bool(re.fullmatch(r"[!-~]+", hub.get_token() or ""))


def _unclaimed(repo: str) -> Remote | None:
    if remote := Remote.at_head(repo):
        remote.refuse_other_model()
    return remote


def _account() -> dict[str, Any]:
    try:
        return hub.HfApi().whoami()
    except errors.HfHubHTTPError as error:
        if error.response.status_code == 401:
            raise InputError(f"The Hub does not accept your token. {_NEW_TOKEN}") from error
        raise


def _require_write(repo: str, account: dict[str, Any], pull_request: bool) -> None:
    if pull_request and hub.HfApi().repo_exists(repo):
        return
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "read":
        raise InputError(f"Your Hub token is read-only. {_NEW_TOKEN}")
    try:
        hub.HfApi().auth_check(repo, write=True)
    except errors.HfHubHTTPError as error:
        if error.response.status_code == 403:
            raise InputError(
                f"You cannot write to {repo}. Choose another repo, or add --pull-request."
            ) from error
        if error.response.status_code not in (401, 404):
            raise
        _require_create(repo.partition("/")[0], account, token)


def _require_create(owner: str, account: dict[str, Any], token: dict[str, Any]) -> None:
    owners = [
        account["name"],
        *(org["name"] for org in account.get("orgs", ()) if org.get("roleInOrg") != "read"),
    ]
    if owner.lower() not in map(str.lower, owners):
        raise InputError(f"You cannot create repos under {owner}. Choose one of {', '.join(owners)}.")
    if token.get("role") == "fineGrained" and not any(
        scope["entity"].get("name", "").lower() == owner.lower()
        and any(re.fullmatch(r"repo\..*write", permission) for permission in scope["permissions"])
        for scope in token.get("fineGrained", {}).get("scoped", ())
    ):
        raise InputError(f"Your Hub token has no right to write under {owner}. {_NEW_TOKEN}")
