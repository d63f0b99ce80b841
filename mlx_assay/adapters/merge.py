"""Fold an adapter into a model, and check that the folder is the adapted model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlx_assay.checkpoint.lora import open_adapter
from mlx_assay.convert import convert
from mlx_assay.convert.options import Options
from mlx_assay.convert.sources import float_source, map_checkpoint
from mlx_assay.errors import CheckFailed
from mlx_assay.models.mapping import MappedTensor
from mlx_assay.progress import notice
from mlx_assay.verify import Report, verify

# Float32 sums in another order move a real model's logits by about 1e-4.
_MAX_PEFT_ERROR = 2e-3
_SAMPLED_WEIGHTS = 1 << 16
_LEAST_KEPT = 0.9


@dataclass(frozen=True)
class Merged:
    folder: Path
    update_kept: float | None
    """The share of the adapter's change to the weights that survived rounding."""
    peft_error: float | None
    """The largest difference from PEFT's float32 logits, before any rounding."""
    report: Report | None


def merge_adapter(
    model: str, adapter: str, output: Path, *, revision: str | None, verifies: bool, **options: Any
) -> Merged:
    exact = Options(dtype="float32", trust_remote_code=Options(**options).trust_remote_code)
    error = _peft_error(model, revision, adapter, exact) if verifies else None
    if error is not None and not error <= _MAX_PEFT_ERROR:
        raise CheckFailed(
            f"The merge's logits are {error:.2g} from PEFT's, so nothing was written. "
            "Merge the adapter in PEFT, and convert the result."
        )
    folder = convert(model, output, revision=revision, adapter=adapter, **options).folder
    kept = _update_kept(
        before=_weights(model, revision, exact),
        wanted=_weights(model, revision, replace(exact, adapter=adapter)),
        written=_weights(folder, None, exact),
    )
    if kept is not None and kept < _LEAST_KEPT:
        notice(
            f"Warning: rounding kept only {kept:.0%} of the adapter's change to the weights. To keep "
            "all of it, merge with --dequantize --dtype float32, or use `generate --adapter` on the model."
        )
    report = verify(folder, trust_remote_code=exact.trust_remote_code) if verifies else None
    return Merged(folder, kept, error, report)


def _weights(source: str | Path, revision: str | None, options: Options) -> dict[str, MappedTensor]:
    return map_checkpoint(float_source(source, revision, options), options).weights


def _update_kept(
    before: dict[str, MappedTensor], wanted: dict[str, MappedTensor], written: dict[str, MappedTensor]
) -> float | None:
    """The written change, projected on the wanted one.

    A quantized weight sits on its grid, so a change of less than half a step is rounded away again. The KL
    of such a folder can look fine.
    """
    along = whole = 0.0
    for name in before.keys() & wanted.keys() & written.keys():
        count = min(before[name].size, _SAMPLED_WEIGHTS)
        old, new = (weights[name].read_flat(0, count).astype(np.float64) for weights in (before, wanted))
        if (change := new - old).any():
            along += float(change @ (written[name].read_flat(0, count) - old))
            whole += float(change @ change)
    return along / whole if whole else None


def _peft_error(model: str, revision: str | None, adapter: str, options: Options) -> float | None:
    from mlx_assay.adapters.peft_check import error_against_peft

    base = float_source(model, revision, options)
    return error_against_peft(base, open_adapter(adapter), trust_remote_code=options.trust_remote_code)
