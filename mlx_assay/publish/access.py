"""Check a repo's name, the login, the right to write and what the repo holds, before any long work."""

import re
from functools import partial
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id

from mlx_assay.errors import InputError
from mlx_assay.publish.remote import OtherModel, Remote
from mlx_assay.publish.retry import retried

_NEW_TOKEN = "Make a write token at huggingface.co/settings/tokens, then run `hf auth login`."
# Someone is waiting for this answer, so it is given up on after a few seconds.
_WAITS = 3


def repo_name(text: str) -> str:
    """`owner/name` or `name`, from either of those or from the repo's address."""
    name = re.sub(r"^https?://(huggingface|hf)\.co/", "", text.strip()).removesuffix("/")
    try:
        validate_repo_id(name)
        if name.isascii():
            return name
    except errors.HFValidationError:
        pass
    raise InputError(
        f"{text!r} is not a repo name. Write OWNER/NAME in at most 96 letters, digits, '-', '_' and '.'."
    )


def check_access(*repos: str, pull_request: bool = False) -> list[str]:
    """The repos' full ids, once it is known that each can be written or created, and holds no other model."""
    names = [repo_name(repo) for repo in repos]
    if not hub.get_token():
        raise InputError("You are not logged in to the Hub. Run `hf auth login`, or set HF_TOKEN.")
    if not _has_usable_token():
        raise InputError(f"Your Hub token holds characters that no token has. {_NEW_TOKEN}")
    account = retried(_account, "checking your login", waits=_WAITS)
    ids = [name if "/" in name else f"{account['name']}/{name}" for name in names]
    for repo in ids:
        retried(partial(_require_write, repo, account, pull_request), f"checking {repo}", waits=_WAITS)
        retried(partial(_unclaimed, repo), f"reading {repo}", waits=_WAITS)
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
        return retried(read, f"reading {name}", waits=0)
    except OtherModel:
        raise
    except InputError:
        return None


def _has_usable_token() -> bool:
    """The HTTP library would quote one with other characters in its error."""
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
            raise InputError(f"The Hub does not accept your token. {_NEW_TOKEN}") from None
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
            ) from None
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
