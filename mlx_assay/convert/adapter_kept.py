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
_MOST_DOUBT = 0.25
_WAY_OUT = "To keep it, merge with --dequantize --dtype float32, or use `generate --adapter` on the model."


def check_adapter_kept(job: Job, folder: Path) -> float | None:
    """The share of an adapter's change to the weights that the folder holds. Too little gets a warning."""
    source = job.checkpoint.source
    if not isinstance(source, AdaptedSource):
        return None
    exact = Options(dtype="float32", trust_remote_code=job.options.trust_remote_code)
    projection = _projected(
        before=_weights(source.id, source.revision, exact, merges=False),
        wanted=_weights(source.id, source.revision, replace(exact, adapter=job.options.adapter), merges=True),
        written=_weights(folder, None, exact, merges=False),
    )
    if projection is None:
        return None
    kept, doubt = projection
    if doubt > _MOST_DOUBT:
        notice(f"Warning: rounding drowns the adapter's change to the weights. {_WAY_OUT}")
        return None
    if kept < _LEAST_KEPT:
        notice(f"Warning: rounding kept only {kept:.0%} of the adapter's change to the weights. {_WAY_OUT}")
    return kept


def _weights(
    source: str | Path, revision: str | None, options: Options, *, merges: bool
) -> dict[str, MappedTensor]:
    return map_checkpoint(float_source(source, revision, options, merges=merges), options).weights


def _projected(
    before: dict[str, MappedTensor], wanted: dict[str, MappedTensor], written: dict[str, MappedTensor]
) -> tuple[float, float] | None:
    """The written change projected on the wanted one, and the standard error that rounding gives that."""
    along = whole = variance = 0.0
    for name in sorted(before.keys() & wanted.keys() & written.keys()):
        count = min(before[name].size, wanted[name].size, _SAMPLED_WEIGHTS)
        old, new = (weights[name].read_flat(0, count).astype(np.float64) for weights in (before, wanted))
        if (change := new - old).any():
            stored = written[name].read_flat(0, count)
            along += float(change @ (stored - old))
            whole += float(change @ change)
            variance += float(np.square(change * (stored - new)).sum())
    return (along / whole, variance**0.5 / whole) if whole else None
