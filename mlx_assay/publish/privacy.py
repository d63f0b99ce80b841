"""Keep this machine's paths, the user's own texts and images, and the Hub token out of an upload."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from mlx_assay.checkpoint.text import JSON_LINES_SUFFIXES
from mlx_assay.errors import InputError
from mlx_assay.verify.report.schema import GivenFile, Report, SourceName

# transformers and trainers note where they read a file from. No other machine has these paths.
_PATH_KEY = re.compile(r'"\w+_(?:path|file|dir)"\s*:\s*(?P<path>"/(?:[^"\\]|\\.)*")')
_GIVEN_KEYS = ("text", "image", "calibration")
_TOKEN = re.compile(r"\bhf_[A-Za-z]{34}\b")
_SHORTEST_TOKEN = 16
# These list every string that a tokenizer knows, some of which look like paths.
_VOCABULARY = re.compile(r"tokenizer\.json|vocab.*|merges\.txt|tekken\.json|.*\.(model|tiktoken)")


def public_name(path: str) -> str:
    """A path's last part, spelt so that nobody takes it for a Hub id. One in the Hub's cache gives its id."""
    origin = SourceName.of(path, None)
    return origin.id if origin.revision else f"./{origin.id}"


def without_given_files(report: Report) -> Report:
    """The figures stay. Quotes of the user's text, what a model made of it, names and hashes go."""
    report = report.model_copy(update={"source_stamp": None}, deep=True)
    settings, losses = report.settings, [loss for loss in (report.quantization, report.rounding) if loss]
    if settings.text or any(part.name == "text" for loss in losses for part in loss.by_kind):
        settings.text, report.greedy = GivenFile(name="a private text", sha256=""), []
        for loss in losses:
            loss.worst = []
    if settings.image:
        settings.image = GivenFile(name="a private image", sha256="")
    return report


def without_given_names(table: Any) -> Any:
    """A recipe or a record, with each text and image named after its use. The suffix tells its format."""
    if not isinstance(table, dict):
        return table
    return {
        key: f"./{key.lower()}{_suffix(value)}"
        if key.lower() in _GIVEN_KEYS and isinstance(value, str)
        else without_given_names(value)
        for key, value in table.items()
    }


def _suffix(path: str) -> str:
    suffix = Path(path).suffix.lower()
    return suffix if suffix in (".txt", ".png", ".jpg", ".jpeg", *JSON_LINES_SUFFIXES) else ""


def without_noted_paths(content: bytes) -> bytes:
    """A JSON config, with the paths that transformers noted in it cut down to their last part."""

    def shortened(match: re.Match) -> str:
        name = json.dumps(public_name(json.loads(match["path"])))
        return match[0].removesuffix(match["path"]) + name

    return _PATH_KEY.sub(shortened, content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


class LocalPaths:
    """The paths that went into a folder: its own, its source's, its adapter's and its texts'."""

    def __init__(self, names: Iterable[str]) -> None:
        # The longest first, since one may lie inside another.
        self._paths = sorted({name for name in names if re.match("/[^/]", name)}, key=len, reverse=True)

    def removed_from(self, value: Any) -> Any:
        """A JSON value with each path as its public name."""
        if isinstance(value, dict):
            return {key: self.removed_from(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.removed_from(item) for item in value]
        if isinstance(value, str):
            return re.sub(_any_of(self._paths), lambda path: public_name(path[0]), value)
        return value

    def refuse_leak(self, name: str, content: bytes) -> None:
        text, token = content.decode(errors="surrogateescape"), hub.get_token() or ""
        if _TOKEN.search(text) or (len(token) >= _SHORTEST_TOKEN and token in text):
            raise InputError(f"{name} holds a Hub token, so nothing was uploaded. Take it out.")
        if _VOCABULARY.fullmatch(name):
            return
        paths = [*self._paths, *([str(Path.home())] if Path.home().name else [])]
        if found := re.search(_any_of([*paths, *(json.dumps(path)[1:-1] for path in paths)]), text):
            raise InputError(f"{name} holds the local path {found[0]}, so nothing was uploaded. Take it out.")


def _any_of(paths: Iterable[str]) -> str:
    """A short path such as /model must not match within an address, a closing tag or a longer name."""
    return rf"(?<![\w./<])(?:{'|'.join(map(re.escape, paths))})(?![\w-])"
