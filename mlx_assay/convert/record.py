"""What a folder records about its making: `conversion.json`, and the `recipe.toml` that makes it again."""

import hashlib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import mlx.core as mx
import tomli_w

from mlx_assay.checkpoint.text import check_format, read_json, write_json
from mlx_assay.convert.options import Options
from mlx_assay.errors import InputError

RECORD = "conversion.json"
SENSITIVITY = "sensitivity.json"
FORMAT = 2

RECIPE = "recipe.toml"
RECIPE_FORMAT = 1


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def rounding_device() -> str:
    """Two devices may round a tie in different directions."""
    return "cpu" if mx.default_device() == mx.cpu else "metal" if mx.metal.is_available() else "cuda"


@dataclass(frozen=True)
class Record:
    source: str
    """A Hub id, or a path on the machine that converted it."""
    revision: str | None
    options: dict[str, Any]
    fingerprint: str
    files: dict[str, str]
    """The sha256 of each file, by name."""
    method: str = "rtn"
    transforms: list[dict[str, Any]] = field(default_factory=list)
    """The plan's changes of tensors or config, in order. `verify` replays them."""
    tensors: dict[str, str] | None = None
    """The XXH3-64 of each stored tensor's bytes, by name. Format 1 has none."""
    device: str | None = None
    """Where the weights were rounded. Format 1 does not say."""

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
            common = (source, revision, options, fingerprint, files)
            match values:
                case {"format": 1}:
                    return Record(*common, method=str(options.get("method", "rtn")))
                case {
                    "method": str(method),
                    "transforms": list(transforms),
                    "tensors": dict(tensors),
                    "device": str(device),
                } if all(isinstance(transform, dict) for transform in transforms):
                    return Record(*common, method, transforms, tensors, device)
    raise InputError(f"{path} is damaged. Delete it, or convert the model again.")


def write_recipe(folder: Path, source: str, revision: str | None, options: Options) -> None:
    (folder / RECIPE).write_text(tomli_w.dumps(recipe_of(source, revision, options)), encoding="utf-8")


def recipe_of(source: str, revision: str | None, options: Options) -> dict[str, Any]:
    """One variant, with the options that differ from their defaults."""
    variant = {
        option.name: value
        for option in fields(options)
        if (value := getattr(options, option.name)) != option.default
    }
    pinned = {"revision": revision} if revision else {}
    return {"format": RECIPE_FORMAT, "source": source, **pinned, "variants": {variant_name(options): variant}}


def variant_name(options: Options) -> str:
    if options.bpw is not None:
        return f"{options.bpw:g}bpw"
    if options.max_bytes is not None:
        return f"{options.max_bytes / 1e6:.0f}MB"
    if options.preset:
        return options.preset
    if options.mode != "affine":
        return options.mode
    return f"{options.bits}bit" if options.bits else "mixed" if options.rules else options.dtype or "float"
