"""Is each stored weight what the record says, and the source's as far as rounding or calibration explains?"""

from collections.abc import Iterator

from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding
from mlx_assay.verify.weights.calibrated import ChangedWeights
from mlx_assay.verify.weights.recorded import changed_files, changed_tensor, not_plainly_rounded, record_of


def check(context: Context) -> Iterator[Finding]:
    """The MLX model runs only if a weight may have been rescaled. PyTorch never does."""
    pair, weights, record = context.pair, context.parameters, record_of(context.pair.folder)
    if record and record.tensors is not None and (fault := changed_tensor(pair, weights, record.tensors)):
        yield fault
        return
    if record and record.method == "rtn":
        fault = not_plainly_rounded(pair, weights, context.matches, record)
    else:
        changed = ChangedWeights(
            pair, weights, context.matches, lambda: context.probes.brief, is_ours=bool(record)
        )
        fault = changed.first_fault()
    if fault:
        yield fault
    elif record and record.tensors is None and record.method != "rtn":
        yield from changed_files(record, context.files)
