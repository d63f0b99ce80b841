"""Cards as they are read: the source's, for its licence, and the one that the user wrote."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
import yaml
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from mlx_assay.checkpoint.text import read_text
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.publish.retry import retried
from mlx_assay.verify.report.schema import SourceName

CARD = "README.md"
_INHERITED = ("license", "license_name", "license_link", "pipeline_tag", "language")
_MAX_METADATA_CHARACTERS = 1_000_000


class Card(NamedTuple):
    metadata: dict[str, Any]
    markdown: str

    @classmethod
    def parse(cls, text: str, name: str) -> "Card":
        header = re.match(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", text, re.DOTALL | re.MULTILINE)
        if not header:
            return cls({}, text)
        try:
            metadata = yaml.safe_load(header[1]) if len(header[1]) < _MAX_METADATA_CHARACTERS else False
        except (yaml.YAMLError, ValueError, RecursionError):
            metadata = False
        if not isinstance(metadata, dict | None):
            raise InputError(
                f"{name} does not start with valid YAML metadata. Mend what is between its --- lines."
            )
        return cls(metadata or {}, text[header.end() :])

    def __str__(self) -> str:
        header = yaml.safe_dump(self.metadata, sort_keys=False, allow_unicode=True)
        return f"---\n{header}---\n\n{self.markdown.strip()}\n"


def own_card(folder: Path, repo: str | None) -> Card:
    """The folder's card, or else the one in the repo, where the user may have edited it."""
    if local := next((path for path in folder.iterdir() if path.name.lower() == CARD.lower()), None):
        return Card.parse(read_text(local), str(local))
    return Card.parse(_hub_card(repo, None) if repo else "", f"The card of {repo}")


def inherited_metadata(
    source: Path | None, origin: SourceName | None, *, may_be_offline: bool
) -> dict[str, Any]:
    """The licence, task and languages on the source's card. Whatever is not text is left out."""
    text = ""
    if source and source.is_absolute() and (source / CARD).is_file():
        text = read_text(source / CARD)
    elif origin and origin.revision:
        try:
            text = _hub_card(origin.id, origin.revision, waits=0 if may_be_offline else None)
        except InputError:
            if not may_be_offline:
                raise
            notice(f"Note: the card of {origin.id} is out of reach, so its licence is not shown.")
    try:
        metadata = Card.parse(text, "The source's card").metadata
    except InputError as error:
        notice(f"Note: {error}")
        return {}
    return {key: words for key in _INHERITED if (words := _words(metadata.get(key)))}


def validate_card(text: str) -> None:
    """The client asks this too, but only once the repo is made and the weights are uploaded."""

    def ask() -> None:
        body = {"content": text, "repoType": "model"}
        url = f"{hub.HfApi().endpoint}/api/validate-yaml"
        response = get_session().post(url, json=body, headers=build_hf_headers())
        if response.status_code == 400:
            reasons = "; ".join(str(error.get("message")) for error in response.json().get("errors", ()))
            raise InputError(
                f"The Hub refuses the card's metadata: {reasons}. Set it in a {CARD} in the folder."
            )
        hf_raise_for_status(response)

    retried(ask, "checking the card")


def _words(value: Any) -> str | list[str]:
    if isinstance(value, list):
        # YAML reads Norwegian's code, no, as false.
        items = ("no" if item is False else item for item in value)
        return [" ".join(item.split()) for item in items if isinstance(item, str)]
    return " ".join(value.split()) if isinstance(value, str) else ""


def _hub_card(repo: str, commit: str | None, *, waits: int | None = None) -> str:
    def download() -> str:
        try:
            # Given a branch and a bad connection, the client would fall back on an old copy in its cache.
            revision = commit or hub.HfApi().model_info(repo).sha
            return read_text(Path(hub.hf_hub_download(repo, CARD, revision=revision)))
        except (
            errors.RemoteEntryNotFoundError,
            errors.RepositoryNotFoundError,
            errors.RevisionNotFoundError,
        ):
            return ""

    return retried(download, f"reading the card of {repo}", waits=waits)
