"""The result of a verification, as a pure function of its findings."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from mlx_assay.verify.finding import Finding

# A failure of one of these kinds is about running the right model. Any other kind means a wrong conversion.
RUNTIME, RANKS, LOSS, KV = "runtime", "ranks", "loss", "kv"
_AFTER_CONVERSION = (RUNTIME, RANKS, LOSS, KV)


class Verdict(NamedTuple):
    status: Literal["passed", "failed", "error"]
    text: str
    """One or two sentences, with what to try."""
    fault: Finding | None = None
    """The first finding that shows a wrong conversion."""


def verdict(findings: Sequence[Finding]) -> Verdict:
    """An error outranks a wrong conversion, which outranks the runtime, the ranks and the losses."""
    if errors := [finding for finding in findings if finding.status == "error"]:
        causes = " ".join(f"The {error.check} check could not run. {error.cause}" for error in errors)
        return Verdict("error", causes)

    failures = [finding for finding in findings if finding.status == "failed"]
    if fault := next((finding for finding in failures if finding.kind not in _AFTER_CONVERSION), None):
        places = [] if fault.layer is None else [f"layer {fault.layer}"]
        places += [] if fault.place in fault.cause else [fault.place]
        where = f": it first departs in {', '.join(places)}" if places else ""
        return Verdict("failed", f"This is not the source's model{where}. {fault.cause}", fault)

    passed = {finding.kind: finding for finding in findings if finding.status == "passed"}
    ranks = f" {passed[RANKS].cause}" if RANKS in passed else ""
    if failures:
        first = min(failures, key=lambda finding: _AFTER_CONVERSION.index(finding.kind))
        lead = "The conversion is right, but no stock runtime is. " if first.kind == RUNTIME else ""
        return Verdict("failed", lead + first.cause + ranks)
    loss = passed.get(LOSS)
    within = (
        f", and its {loss.measure} of {loss.figure:.3g} is within the limit of {loss.limit:g}" if loss else ""
    )
    return Verdict("passed", f"It computes the source's function{within}.{ranks}")
