"""Is each stored weight the source's, as far as rounding or a calibration explains?"""

from collections.abc import Iterator

from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding
from mlx_assay.verify.weights.audit import Match
from mlx_assay.verify.weights.calibrated import ChangedWeights


def check(context: Context) -> Iterator[Finding]:
    """The MLX model runs only if a weight differs by more than rounding. PyTorch never does."""
    if context.worst_match == Match.CHANGED:
        changed = ChangedWeights(context.pair, context.parameters, context.matches)
        if fault := changed.first_fault(context.probes.brief):
            yield fault
