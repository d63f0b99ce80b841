"""What passes between a verification and the process in which a stock runtime runs."""

from pathlib import Path
from typing import Any, NamedTuple

Inputs = dict[str, Any]
"""NumPy arrays: `input_ids` `[1, tokens]`, and a vision model's other inputs."""


class Open(NamedTuple):
    """Load a folder. The answer is `Opened`."""

    folder: Path
    device: str
    text: str | None
    """For the runtime's tokenizer. With None, only the model is loaded."""
    picture: Any = None
    """A PIL image, for the runtime's processor to prepare along with `question`."""
    question: str = ""


class Opened(NamedTuple):
    ids: list[int] | None
    image_inputs: Inputs | None


class Sweep(NamedTuple):
    """Prompts that share one load of each layer. A list of sweeps is answered with `Logits` for each."""

    prompts: list[tuple[Inputs, int]]
    """Each with the number of last positions whose logits are wanted, or 0 for all."""
    cast: tuple[tuple[str, ...], str] | None = None
    """Weights in any of these dtypes are cast to that one."""
    asks_for_weights: bool = False
    """Whether to take those weights from the verification, with `WeightWanted`, and not from the folder."""


class Logits(NamedTuple):
    sweep: int
    prompt: int
    values: Any
    """`[kept positions, vocabulary]`, in the dtype that the model gave."""


class WeightWanted(NamedTuple):
    name: str


class Raised(NamedTuple):
    """It takes the place of any answer, and ends the request."""

    summary: str
    traceback: str
    by_runtime: bool
    """False if our own code raised, or the machine lacked memory or a package."""


READY, DONE, CLOSE, CLOSED = "ready", "done", "close", "closed"
