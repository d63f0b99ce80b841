"""What is uploaded: the model's files, and our own files rewritten to hold nothing private.

Private means this machine's paths, the user's own texts, images and recordings, and the Hub token.
"""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import tomli_w

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.formats.sentence import is_dense_file
from mlx_assay.checkpoint.reader import INDEX
from mlx_assay.checkpoint.source import is_draft_file
from mlx_assay.checkpoint.text import JSON_LINES_SUFFIXES, read_json, read_text
from mlx_assay.convert.record import RECIPE, RECORD, SENSITIVITY, read_record
from mlx_assay.errors import CheckFailed, InputError
from mlx_assay.publish.names import CONFIGS, as_config, small_files, strings
from mlx_assay.publish.upload import File
from mlx_assay.quantize.kv import setting as kv
from mlx_assay.transforms.basis import BASIS
from mlx_assay.verify.report.page import render
from mlx_assay.verify.report.schema import PAGE, REPORT, GivenFile, Report, SourceName, is_model_file

# transformers and trainers note where they read a file from. No other machine has these paths.
_PATH_KEY = re.compile(r'"\w+_(?:path|file|dir)"\s*:\s*(?P<path>"/(?:[^"\\]|\\.)*")')
_GIVEN_KEYS = ("text", "image", "audio", "calibration")
_TOKEN = re.compile(r"\bhf_[A-Za-z]{34}\b")
_SHORTEST_TOKEN = 16
# These list every string that a tokenizer knows, some of which look like paths.
_VOCABULARY = re.compile(
    r"tokenizer\.json|vocab.*|merges\.txt|normalizer\.json|tekken\.json|.*\.(model|tiktoken)"
)

_MEASUREMENTS = (SENSITIVITY, kv.PROFILE, kv.PLOT)


def public_name(path: str) -> str:
    """A path's last part, spelt so that nobody takes it for a Hub id. One in the Hub's cache gives its id."""
    origin = SourceName.of(path, None)
    return origin.id if origin.revision else f"./{origin.id}"


def without_given_files(report: Report) -> Report:
    """The report without quotes of the user's text, replies to it, or file names and hashes."""
    report = report.model_copy(update={"source_stamp": None}, deep=True)
    settings, losses = report.settings, [loss for loss in (report.quantization, report.rounding) if loss]
    if settings.text or any(part.name == "text" for loss in losses for part in loss.by_kind):
        settings.text, report.greedy = GivenFile(name="a private text", sha256=""), []
        for loss in losses:
            loss.worst = []
    if settings.audio:
        settings.audio = GivenFile(name="a private recording", sha256="")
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
    return (
        suffix
        if suffix in (".txt", ".png", ".jpg", ".jpeg", ".wav", ".mp3", ".flac", *JSON_LINES_SUFFIXES)
        else ""
    )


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


@dataclass(frozen=True)
class Contents:
    files: dict[str, File]
    """All but the card and its plot."""
    report: Report | None
    recipe: str | None
    paths: LocalPaths


def gather(
    checkpoint: Checkpoint, hashes: Mapping[str, str], report: Report | None, source: Path | None
) -> Contents:
    """Collect the files to upload, and rewrite our own to describe them. `hashes` are the gate's."""
    folder = Path(checkpoint.source.id)
    record = read_json(folder / RECORD) if read_record(folder) else None
    recipe = _read_recipe(folder / RECIPE)
    paths = LocalPaths([str(folder), str(source), *strings([record, recipe])])
    record, recipe = without_given_names(record), without_given_names(recipe)

    files = _model_files(checkpoint, hashes)
    sent = {name: file.sha256 for name, file in files.items() if name in hashes}
    for name in checkpoint.source.files.keys() & _MEASUREMENTS:
        files[name] = File.of((folder / name).read_bytes())
    if kv.PROFILE in files and "text_sha256" in (profile := as_config(files[kv.PROFILE].read())):
        files[kv.PROFILE] = _json_file(profile | {"text_sha256": ""})
    if record:
        written = {name: files[name].sha256 for name in record["files"] if name in files}
        files[RECORD] = _json_file(paths.removed_from(_pinned(record)) | {"files": written})
    text = tomli_w.dumps(paths.removed_from(_pinned(recipe))) if recipe else None
    if text:
        files[RECIPE] = File.of(text.encode())
    if report:
        report = without_given_files(report)
        report = Report.model_validate(paths.removed_from(report.model_dump(mode="json")) | {"files": sent})
        files[REPORT] = _json_file(report.model_dump(mode="json"))
        files[PAGE] = File.of(render(report).encode())
    return Contents(files, report, text, paths)


def _model_files(checkpoint: Checkpoint, hashes: Mapping[str, str]) -> dict[str, File]:
    source, shards = checkpoint.source, set(checkpoint.shard_of.values())
    files = {name: File(source.path(name), hashes[name], source.files[name]) for name in sorted(shards)}
    whole = sorted(name for name in hashes if is_draft_file(name) or is_dense_file(name) or name == BASIS)
    files |= {name: File(source.path(name), hashes[name], source.files[name]) for name in whole}
    names = small_files(source.files, lambda name: source.path(name).read_bytes())
    if INDEX in source.files and _lists_only(checkpoint.json(INDEX), shards):
        names.append(INDEX)
    for name in names:
        file = File.of(source.path(name).read_bytes())
        if file.sha256 != hashes.get(name, None if is_model_file(name) else file.sha256):
            raise CheckFailed(f"{name} changed after it was checked, so nothing was uploaded.")
        files[name] = File.of(without_noted_paths(file.read())) if name in CONFIGS else file
    return files


def _lists_only(index: dict[str, Any], shards: set[str]) -> bool:
    """Some converters leave their source's index beside the weights."""
    listed = index.get("weight_map")
    return isinstance(listed, dict) and {str(name).removeprefix("./") for name in listed.values()} == shards


def _read_recipe(path: Path) -> dict[str, Any] | None:
    try:
        return tomllib.loads(read_text(path)) if path.is_file() else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Mend it or delete it.") from error


def _pinned(table: dict[str, Any]) -> dict[str, Any]:
    """A source inside the Hub's cache is named by its id, so its commit must be given too."""
    revision = SourceName.of(str(table.get("source")), table.get("revision")).revision
    return table | {"revision": revision} if revision else table


def _json_file(value: Any) -> File:
    return File.of(f"{json.dumps(value, indent=2)}\n".encode())
