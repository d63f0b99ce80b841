"""Whether a merged adapter survived rounding.

A stored weight sits on its grid, so a change of less than half a step is rounded away again. The KL of such
a folder can look fine.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mlx_assay.checkpoint.lora.merge import AdaptedSource
from mlx_assay.convert.job import Job
from mlx_assay.convert.options import Options
from mlx_assay.convert.sources import float_source, map_checkpoint
from mlx_assay.models.mapping import MappedTensor
from mlx_assay.progress import notice

_SAMPLED_WEIGHTS = 1 << 16
_LEAST_KEPT = 0.9


def check_adapter_kept(job: Job, folder: Path) -> float | None:
    """The share of an adapter's change to the weights that the folder holds. Too little gets a warning."""
    source = job.checkpoint.source
    if not isinstance(source, AdaptedSource):
        return None
    exact = Options(dtype="float32", trust_remote_code=job.options.trust_remote_code)
    kept = _projected(
        before=_weights(source.id, source.revision, exact, merges=False),
        wanted=_weights(source.id, source.revision, replace(exact, adapter=job.options.adapter), merges=True),
        written=_weights(folder, None, exact, merges=False),
    )
    if kept is not None and kept < _LEAST_KEPT:
        notice(
            f"Warning: rounding kept only {kept:.0%} of the adapter's change to the weights. To keep "
            "all of it, merge with --dequantize --dtype float32, or use `generate --adapter` on the model."
        )
    return kept


def _weights(
    source: str | Path, revision: str | None, options: Options, *, merges: bool
) -> dict[str, MappedTensor]:
    return map_checkpoint(float_source(source, revision, options, merges=merges), options).weights


def _projected(
    before: dict[str, MappedTensor], wanted: dict[str, MappedTensor], written: dict[str, MappedTensor]
) -> float | None:
    """The written change, projected on the wanted one."""
    along = whole = 0.0
    for name in sorted(before.keys() & wanted.keys() & written.keys()):
        count = min(before[name].size, wanted[name].size, _SAMPLED_WEIGHTS)
        old, new = (weights[name].read_flat(0, count).astype(np.float64) for weights in (before, wanted))
        if (change := new - old).any():
            along += float(change @ (written[name].read_flat(0, count) - old))
            whole += float(change @ change)
    return along / whole if whole else None
