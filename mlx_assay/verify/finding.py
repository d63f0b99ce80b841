"""A Finding: one answer of one check."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "failed", "warning", "skipped", "error"]

UNEXPLAINED = "None of the tested causes explains it."


@dataclass(frozen=True)
class Finding:
    status: Status
    """`skipped` means that a check does not apply. `error` means that it should have run and could not."""
    place: str
    """The module or file at fault, or else what was looked at, such as `stop ids`."""
    cause: str
    """What was found, in sentences for the user. No code reads it."""
    kind: str = ""
    """The cause in one word, for programs. docs/reports.md lists them."""
    figure: float | None = None
    """What was measured, such as a KL or the largest error of a logit."""
    limit: float | None = None
    """The largest `figure` that passes, if the user sets one."""
    measure: str = "KL"
    """What a loss's `figure` is."""
    check: str = ""
    """The check's name. The runner fills in this and `layer`."""
    layer: int | None = None


def failed(place: str, kind: str, cause: str, figure: float | None = None) -> Finding:
    return Finding("failed", place, cause, kind, figure)


def module_of(parameter: str) -> str:
    module, _, last = parameter.rpartition(".")
    return module if last in ("weight", "bias", "scales", "biases") else parameter
