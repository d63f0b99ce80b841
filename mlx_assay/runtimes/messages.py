"""What passes between a verification and the process in which a stock runtime runs."""

from pathlib import Path
from typing import Any, NamedTuple

from mlx_assay.inputs import Inputs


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


class Retrieve(NamedTuple):
    """Call a function of the card's snippet. The answers are one array for each call, and then `DONE`."""

    device: str
    snippet: str
    function: str
    calls: list[tuple[Any, ...]]
    wide_calls: list[tuple[Any, ...]]
    """These follow, with every float weight in float32."""


class Spoken(NamedTuple):
    samples: Any
    ids: list[int]
    """The source's prompt and transcript, with its timestamps."""
    text: list[int]
    """The transcript's words alone."""


class Listen(NamedTuple):
    """The answers are `Heard` for each clip, `Listened`, and then `DONE`."""

    device: str
    snippet: str
    clips: list[Spoken]
    inputs: Inputs
    """For the encoder and the decoder apart, in float32."""


class Heard(NamedTuple):
    features: Any
    """`[mels, frames]`"""
    logits: Any
    """On the source's transcript."""
    tokens: list[int]
    """Its own transcript."""
    times: dict[int, float]
    """When each word of the source's transcript starts, by the place of its first token."""


class Listened(NamedTuple):
    outputs: dict[str, Any]


class WeightWanted(NamedTuple):
    name: str


class Raised(NamedTuple):
    """It takes the place of any answer, and ends the request."""

    summary: str
    traceback: str
    by_runtime: bool
    """False if our own code raised, or the machine lacked memory or a package."""


READY, DONE, CLOSE, CLOSED = "ready", "done", "close", "closed"


def run_snippet(snippet: str) -> dict[str, Any]:
    """The names that a card's snippet defines. It is our own code, from `snippets/`."""
    names: dict[str, Any] = {"__name__": "snippet"}
    exec(snippet, names)
    return names
