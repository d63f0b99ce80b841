"""What is wrong with a folder, and where."""

from typing import NamedTuple

UNEXPLAINED = "None of the tested causes explains it."


class Fault(NamedTuple):
    module: str
    kind: str
    cause: str


def module_of(parameter: str) -> str:
    module, _, last = parameter.rpartition(".")
    return module if last in ("weight", "bias", "scales", "biases") else parameter
