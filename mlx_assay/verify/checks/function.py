"""With the source's weights in it, does the folder's model compute what PyTorch's does?"""

from collections.abc import Iterator

from mlx_assay.models.registry import own_families
from mlx_assay.tasks.probes import Recording
from mlx_assay.verify.context import Context
from mlx_assay.verify.diagnose.departure import Departure, Rounding
from mlx_assay.verify.diagnose.raised import blame_folder
from mlx_assay.verify.finding import Finding
from mlx_assay.verify.harness.definition import DefinitionError

# As a multiple of the tolerance.
_FAINT = 0.1


def check(context: Context) -> Iterator[Finding]:
    if isinstance(error := context.run, DefinitionError):
        probe = error.probe or context.probes.first
        yield blame_folder(context.pair, context.read, error, lambda runner: runner.forward(probe))
    else:
        yield from _explain_gaps(context)


def _explain_gaps(context: Context) -> Iterator[Finding]:
    """Stops at the first fault. A gap that magnified rounding explains is replaced by what is left."""
    pair, gaps = context.pair, context.measurements.twin_gaps
    ordered = sorted(gaps, key=lambda probe: (probe.kind == "image", len(probe.ids)))
    wrong = [probe for probe in ordered if not gaps[probe].agrees]
    # An error within the tolerance is a fault too, if the source's config removes most of it.
    for probe in wrong or [probe for probe in ordered if gaps[probe].excess > _FAINT][:1]:
        error = gaps[probe].absolute
        departure = Departure(pair, context.expected, probe, context.reference.outputs[probe], gaps[probe])
        if fault := departure.config_fault():
            yield fault
            return
        if departure.gap.agrees or departure.is_slight:
            continue
        if isinstance(found := departure.definition_fault(), Rounding):
            gaps[probe] = found.left
            cause = f"{found.cause} All else agrees, so the largest error leaves this out."
            yield Finding("passed", found.place, cause, figure=error)
            # The others are likely ties too, and can share one pass of the reference.
            context.expected.get([Recording(other, blocks=True) for other in wrong])
        elif probe.kind == "long" and pair.folder.config["model_type"] not in own_families():
            # No folder could do better, and this one is right on shorter prompts.
            cause = (
                f"MLX's definition departs from PyTorch's by {error:.2g} in {found.place} at "
                f"{len(probe.ids):,} tokens, past the sliding window or RoPE limit. Keep prompts shorter."
            )
            yield Finding("warning", "long prompts", cause, figure=error)
        else:
            yield found
            return
    for probe, (error, _) in gaps.items():
        if probe.kind == "image":
            yield Finding("passed", "image", f"With an image, it agrees within {error:.1g}.", figure=error)
