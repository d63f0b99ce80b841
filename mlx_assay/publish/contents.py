"""Which of a folder's files belong to its model, and the form in which each is uploaded."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.reader import INDEX
from mlx_assay.checkpoint.text import read_json, read_text
from mlx_assay.convert.record import RECIPE, RECORD, SENSITIVITY, read_record
from mlx_assay.errors import CheckFailed, InputError
from mlx_assay.publish.names import CONFIGS, as_config, small_files, strings
from mlx_assay.publish.privacy import (
    LocalPaths,
    without_given_files,
    without_given_names,
    without_noted_paths,
)
from mlx_assay.publish.upload import File
from mlx_assay.quantize.kv import setting as kv
from mlx_assay.verify.report.page import render
from mlx_assay.verify.report.schema import PAGE, REPORT, Report, SourceName, is_model_file

_MEASUREMENTS = (SENSITIVITY, kv.PROFILE, kv.PLOT)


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
    """`hashes` are those that the gate saw. Our own files are rewritten to describe what is sent."""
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
        raise InputError(f"{path} is not valid TOML: {error}. Mend it or delete it.") from None


def _pinned(table: dict[str, Any]) -> dict[str, Any]:
    """A source inside the Hub's cache is named by its id, so its commit must be given too."""
    revision = SourceName.of(str(table.get("source")), table.get("revision")).revision
    return table | {"revision": revision} if revision else table


def _json_file(value: Any) -> File:
    return File.of(f"{json.dumps(value, indent=2)}\n".encode())
