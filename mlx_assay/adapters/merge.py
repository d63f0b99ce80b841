"""Fold an adapter into a model, and check that the folder is the adapted model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_assay.checkpoint.locate import open_source
from mlx_assay.checkpoint.lora import open_adapter
from mlx_assay.convert.api import plan_job
from mlx_assay.convert.options import Options
from mlx_assay.convert.sources import float_source
from mlx_assay.convert.write.folder import write_folder
from mlx_assay.disk import user_path
from mlx_assay.errors import CheckFailed
from mlx_assay.verify import Report, verify

# Float32 sums in another order move a real model's logits by about 1e-4.
_MAX_PEFT_ERROR = 2e-3


@dataclass(frozen=True)
class Merged:
    folder: Path
    update_kept: float | None
    """The share of the adapter's change to the weights that survived rounding, if it made any."""
    bytes: int
    """Of the tensors."""
    peft_error: float | None
    """The largest difference from PEFT's float32 logits, before any rounding."""
    report: Report | None


def merge_adapter(
    model: str, adapter: str, output: Path, *, revision: str | None, verifies: bool, **options: Any
) -> Merged:
    job, folder = plan_job(model, revision, Options(adapter=adapter, **options)), user_path(output)
    exact = Options(dtype="float32", trust_remote_code=job.options.trust_remote_code)
    error = _peft_error(model, revision, adapter, exact) if verifies else None
    if error is not None and not error <= _MAX_PEFT_ERROR:
        raise CheckFailed(
            f"The merge's logits are {error:.2g} from PEFT's, so nothing was written. "
            "Merge the adapter in PEFT, and convert the result."
        )
    job.announce_notes()
    write_folder(job, folder)
    report = verify(folder, trust_remote_code=exact.trust_remote_code) if verifies else None
    return Merged(folder, job.update_kept, job.plan.nbytes, error, report)


def _peft_error(model: str, revision: str | None, adapter: str, options: Options) -> float | None:
    from mlx_assay.adapters.peft_check import error_against_peft

    files, opened = open_source(model, revision), open_adapter(adapter)
    base = float_source(files, None, options, merges=files.id != opened.source.id)
    return error_against_peft(base, opened, trust_remote_code=options.trust_remote_code)
