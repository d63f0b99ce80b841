"""`conversion.json`: where a folder came from, and what was written into it."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mlx_assay.checkpoint.text import check_format, read_json, write_json
from mlx_assay.errors import InputError

RECORD = "conversion.json"
SENSITIVITY = "sensitivity.json"
FORMAT = 1


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Record:
    source: str
    """A Hub id, or a path on the machine that converted it."""
    revision: str | None
    options: dict[str, Any]
    fingerprint: str
    files: dict[str, str]
    """The sha256 of each file, by name."""

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, {"format": FORMAT, **asdict(self)})

    def matches(self, folder: Path) -> bool:
        return all(
            (folder / name).is_file() and file_sha256(folder / name) == digest
            for name, digest in self.files.items()
        )


def read_record(folder: Path) -> Record | None:
    """None for a folder that another tool made."""
    path = folder / RECORD
    if not path.is_file():
        return None
    values = read_json(path)
    check_format(values.get("format"), FORMAT, path)
    match values:
        case {
            "source": str(source),
            "revision": str() | None as revision,
            "options": dict(options),
            "fingerprint": str(fingerprint),
            "files": dict(files),
        }:
            return Record(source, revision, options, fingerprint, files)
    raise InputError(f"{path} is damaged. Delete it, or convert the model again.")
