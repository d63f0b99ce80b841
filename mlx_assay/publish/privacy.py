"""Keep this machine's paths, and so its user's name, and the Hub token out of what is uploaded."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from mlx_assay.errors import InputError
from mlx_assay.verify.report import Origin

# transformers notes where it read a file from. It ignores these when it loads one.
_PATH_KEY = re.compile(r'"(?:_?name_or_path|\w+_file|cache_dir)"\s*:\s*(?P<path>"/(?:[^"\\]|\\.)*")')
_TOKEN = re.compile(r"\bhf_[A-Za-z]{34}\b")
_SHORTEST_TOKEN = 16
# These list every string that a tokenizer knows, some of which look like paths.
_VOCABULARY = re.compile(r"tokenizer\.json|vocab.*|merges\.txt|tekken\.json|.*\.(model|tiktoken)")


def public_name(path: str) -> str:
    """A path's last part, spelt so that nobody takes it for a Hub id. One in the Hub's cache gives its id."""
    origin = Origin.of(path, None)
    return origin.id if origin.revision else f"./{origin.id}"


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
