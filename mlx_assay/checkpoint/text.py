"""Text and JSON: files as people save them, and our own."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_assay.errors import InputError

Config = dict[str, Any]

MAX_TEXT_BYTES = 100_000_000
MAX_JSON_DEPTH = 64
# 100 MB of empty lists would take gigabytes once parsed.
MAX_JSON_VALUES = 10_000_000
LFS_POINTER = "version https://git-lfs"
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_text(path: Path) -> str:
    """A UTF-8 file, with or without a BOM, and with any line ending."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            # A pipe has no size, so what is read is bounded too.
            size = path.stat().st_size or MAX_TEXT_BYTES
            if size <= MAX_TEXT_BYTES and len(text := file.read(size + 1)) <= MAX_TEXT_BYTES:
                return text
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    raise InputError(f"{path} is past the limit of 100 MB. Check that it is the right file.")


def parse_object(text: str, name: str, advice: str = "Mend it or download it again.") -> Config:
    if text.startswith(LFS_POINTER):
        raise InputError(f"{name} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    if sum(map(text.count, ",[{")) > MAX_JSON_VALUES:
        raise InputError(f"{name} is past the limit of {MAX_JSON_VALUES:,} JSON values. {advice}")
    too_deep = InputError(f"{name} is nested past the limit of {MAX_JSON_DEPTH} levels. {advice}")
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON ({error}). {advice}") from error
    if not isinstance(value, dict):
        raise InputError(f"{name} must hold a JSON object. {advice}")
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        children = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return value
    raise too_deep


def read_json(path: Path) -> Config:
    return parse_object(read_text(path), str(path))


def json_lines(text: str, path: Path, advice: str) -> Iterator[tuple[int, Config]]:
    """The number and the object of each line that is not blank."""
    # `splitlines` would also cut at separators that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            record = parse_object(line, f"Line {number} of {path}", advice)
            # This is valid JSON, and crashes a tokenizer.
            if _SURROGATE.search(json.dumps(record, ensure_ascii=False)):
                raise InputError(f"Line {number} of {path} escapes half of a character. Mend or remove it.")
            yield number, record


def check_format(version: Any, known: int, name: object) -> None:
    """Refuse a file of ours whose `format` is later than this release's."""
    if isinstance(version, int) and version > known:
        raise InputError(f"{name} comes from a newer mlx-assay. Upgrade to open it.")


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")


def json_sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()
