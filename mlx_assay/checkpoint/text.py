"""Text and JSON files as people save them."""

import json
from pathlib import Path
from typing import Any

from mlx_assay.errors import InputError

Config = dict[str, Any]

MAX_TEXT_BYTES = 100_000_000


def read_text(path: Path) -> str:
    """A UTF-8 file, with or without a BOM, and with any line ending."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is past the limit of 100 MB. Check that it is the right file.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def parse_object(text: str | bytes, name: str) -> Config:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}). Mend it or download it again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{name} must hold a JSON object. Mend it or download it again.")
    return value


def read_json(path: Path) -> Config:
    return parse_object(read_text(path), str(path))
