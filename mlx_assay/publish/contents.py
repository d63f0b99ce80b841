"""Which of a folder's files belong to its model, and the form in which each is uploaded."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.companions import is_companion
from mlx_assay.checkpoint.reader import CONFIG, INDEX
from mlx_assay.checkpoint.text import read_json, read_text
from mlx_assay.convert.recipe_file import RECIPE
from mlx_assay.convert.record import RECORD, SENSITIVITY, read_record
from mlx_assay.errors import CheckFailed, InputError
from mlx_assay.publish.privacy import LocalPaths, without_noted_paths
from mlx_assay.publish.upload import File
from mlx_assay.quantize.kv import setting as kv
from mlx_assay.verify.page import render
from mlx_assay.verify.report import PAGE, REPORT, Origin, Report

PLOT = "parity.png"
LICENCE = re.compile(r"(licen[cs]e|copying).*", re.IGNORECASE)
_MEASUREMENTS = (SENSITIVITY, kv.PROFILE, kv.PLOT)
_OURS = (REPORT, PAGE, PLOT, RECORD, RECIPE, *_MEASUREMENTS)
_WEIGHTS = re.compile(r"(model|weights|pytorch_model)[^/]*\.(safetensors|bin)(\.index\.json)?")
_KEPT_IN_REPO = re.compile(r"(licen[cs]e|copying|notice|use_policy).*|.*\.py", re.IGNORECASE)
# What editors, Finder and browsers leave beside a file.
_COPY = re.compile(r"~$|\.(bak|old|orig|tmp|swp|backup)\b|[ _-](copy|old|backup)\b| \(?\d+\)?(\.|$)", re.I)


@dataclass(frozen=True)
class Contents:
    files: dict[str, File]
    """All but the card and its plot."""
    report: Report | None
    recipe: str | None
    paths: LocalPaths


def belongs_to_a_model(name: str) -> bool:
    """Whether a file in a repo must go with its old model: a leftover template would outrank the new one."""
    is_companion_of_old = is_companion(name) and not _KEPT_IN_REPO.fullmatch(name)
    return name in _OURS or is_companion_of_old or bool(_WEIGHTS.fullmatch(name))


def gather(checkpoint: Checkpoint, hashes: Mapping[str, str], report: Report | None) -> Contents:
    """`hashes` are those that the gate saw. Our own files are rewritten to describe what is sent."""
    folder = Path(checkpoint.source.id)
    record = read_json(folder / RECORD) if read_record(folder) else None
    recipe = _read_recipe(folder / RECIPE)
    paths = LocalPaths([str(folder), *_strings([record, recipe])])

    files = _model_files(checkpoint, hashes)
    sent = {name: file.sha256 for name, file in files.items()}
    for name in checkpoint.source.files.keys() & _MEASUREMENTS:
        files[name] = File.of((folder / name).read_bytes())
    if record:
        written = {name: files[name].sha256 for name in record["files"] if name in files}
        files[RECORD] = _json_file(paths.removed_from(_pinned(record)) | {"files": written})
    text = tomli_w.dumps(paths.removed_from(_pinned(recipe))) if recipe else None
    if text:
        files[RECIPE] = File.of(text.encode())
    if report:
        report = Report.model_validate(paths.removed_from(report.model_dump(mode="json")) | {"files": sent})
        files[REPORT] = _json_file(report.model_dump(mode="json"))
        files[PAGE] = File.of(render(report).encode())
    return Contents(files, report, text, paths)


def _model_files(checkpoint: Checkpoint, hashes: Mapping[str, str]) -> dict[str, File]:
    source, shards = checkpoint.source, set(checkpoint.shard_of.values())
    files = {name: File(source.path(name), hashes[name], source.files[name]) for name in sorted(shards)}
    names = [CONFIG, *(name for name in checkpoint.companions if not _COPY.search(name))]
    if INDEX in source.files and _lists_only(checkpoint.json(INDEX), shards):
        names.append(INDEX)
    contents = {name: source.path(name).read_bytes() for name in names}
    for name in _without_unused_code(contents):
        if File.of(contents[name]).sha256 != hashes.get(name):
            raise CheckFailed(f"{name} changed after it was checked, so nothing was uploaded.")
        is_config = name.endswith("config.json")
        files[name] = File.of(without_noted_paths(contents[name]) if is_config else contents[name])
    return files


def _lists_only(index: dict[str, Any], shards: set[str]) -> bool:
    """Some converters leave their source's index beside the weights."""
    listed = index.get("weight_map")
    return isinstance(listed, dict) and {str(name).removeprefix("./") for name in listed.values()} == shards


def _without_unused_code(contents: dict[str, bytes]) -> list[str]:
    """A Python file is the model's if a config names it, or a file that a config names imports it."""
    kept = [name for name in contents if not name.endswith(".py")]
    readers = [name for name in kept if name.endswith("config.json")]
    for reader in readers:
        for name in contents:
            module = re.escape(name.removesuffix(".py").encode())
            if name not in kept and re.search(
                rb'(?:"|--)%b\.\w|\.%b import' % (module, module), contents[reader]
            ):
                kept.append(name)
                readers.append(name)
    return kept


def _read_recipe(path: Path) -> dict[str, Any] | None:
    try:
        return tomllib.loads(read_text(path)) if path.is_file() else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Mend it or delete it.") from None


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _pinned(table: dict[str, Any]) -> dict[str, Any]:
    """A source inside the Hub's cache is named by its id, so its commit must be given too."""
    revision = Origin.of(str(table.get("source")), table.get("revision")).revision
    return table | {"revision": revision} if revision else table


def _json_file(value: Any) -> File:
    return File.of(f"{json.dumps(value, indent=2)}\n".encode())
