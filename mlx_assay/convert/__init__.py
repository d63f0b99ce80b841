"""Source to Plan to folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_assay.convert.across import prepared
from mlx_assay.convert.folder import write_folder
from mlx_assay.convert.job import plan_job
from mlx_assay.convert.options import Options
from mlx_assay.disk import user_path

__all__ = ["Conversion", "convert"]


@dataclass(frozen=True)
class Conversion:
    folder: Path
    bytes: int
    """Of the weight files."""
    bits_per_weight: float
    files: dict[str, str]
    """The sha256 of each file, by name."""
    notes: tuple[str, ...]


def convert(
    source: str | Path,
    output: str | Path,
    *,
    revision: str | None = None,
    stream: bool = False,
    **options: Any,
) -> Conversion:
    """Write the MLX folder `output` from a Hub id or a folder. `mlx_assay.verify.verify` checks it.

    The options are the command's flags: `bits=4`, `group_size=32`, `rules=["*down_proj=6"]` and so on.
    """
    folder, settings = user_path(output), Options(**options)
    with prepared(source, revision, settings, stream=stream) as (opened, pinned, ranks):
        job = plan_job(opened, pinned, settings)
        if ranks.leads:
            job.announce_notes()
        record = write_folder(job, folder, ranks, streamed=stream)
    size = sum(file.stat().st_size for file in folder.glob("model*.safetensors"))
    return Conversion(folder, size, job.plan.bits_per_weight, record.files, job.plan.notes)
