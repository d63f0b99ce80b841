"""`part.json`: which layers of which model a part's folder holds."""

from dataclasses import asdict, dataclass

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.text import check_format
from mlx_assay.errors import InputError

PART_FILE = "part.json"
PART_FOLDERS = "part-*-of-*"
FORMAT = 1


@dataclass(frozen=True)
class PartFile:
    part: int
    """Counted from 1, so that rank 0 runs part 1."""
    parts: int
    start: int
    stop: int
    """It holds layers `[start, stop)`."""
    model: dict[str, str]
    """What tells the whole model from any other."""

    def as_json(self) -> Config:
        return {"format": FORMAT, **asdict(self)}


def part_name(part: int, parts: int) -> str:
    return f"part-{part:0{len(str(parts))}d}-of-{parts}"


def read_part_file(checkpoint: Checkpoint) -> PartFile | None:
    """None for a whole model."""
    if PART_FILE not in checkpoint.source.files:
        return None
    where, values = f"{checkpoint.source.id}/{PART_FILE}", checkpoint.json(PART_FILE)
    check_format(values.get("format"), FORMAT, where)
    match values:
        case {
            "part": int(part),
            "parts": int(parts),
            "start": int(start),
            "stop": int(stop),
            "model": dict(model),
        }:
            return PartFile(part, parts, start, stop, model)
    raise InputError(f"{where} is damaged. Copy the part again, or split the model again.")
