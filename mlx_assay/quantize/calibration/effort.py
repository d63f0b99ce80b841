"""What each `--effort` spends: how much text it reads, and how hard it searches."""

from typing import NamedTuple

FITTED = {2: 0.38, 3: 0.53, 4: 0.6, 5: 0.63, 6: 0.64, 8: 0.64}
"""By bits: the loss on a searched grid in SmolLM2-135M, as a share of uniform noise's. Few bits clip most."""


class Effort(NamedTuple):
    windows: int | None
    """The most windows of the text that it reads."""
    length: int | None
    """The most tokens of each. A few tokens from many places teach more than many from a few."""
    backward_share: float
    """The share of those windows that gradients are taken on. With none, one pass does it all."""
    clips: int
    """The places that each end of a group's range is tried at. Every pair is tried."""
    finalists: int
    """The ranges that are then tried with error feedback."""
    row_blocks: tuple[float, ...] = (1 / 32, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
    """Where the blocks of rows end. The first are small, because a few directions of G outweigh the rest."""
    block_steps: int = 0
    """The steps of ADMM that follow GPTQ, for a weight in a block."""
    table_steps: int = 0
    """The same for the embedding and the head."""
    table_share: float = 0
    """The share of their rows that take those steps. A few frequent tokens bear most of the loss."""
    basis_windows: int = 0
    """The windows that a new basis is chosen on. With none, the source's basis stays."""
    output_floor: float = 0
    """What G's diagonal gains, as a share of its mean. It bounds the error that a quiet row is handed."""

    def sample(self, windows: list[list[int]]) -> list[list[int]]:
        """Evenly spread over the text."""
        count = min(self.windows or len(windows), len(windows))
        return [windows[index * len(windows) // count][: self.length] for index in range(count)]


LOW = Effort(windows=32, length=128, backward_share=0, clips=3, finalists=2)
NORMAL = Effort(
    windows=None, length=None, backward_share=0.35, clips=5, finalists=6, table_steps=60, table_share=1 / 8
)
HIGH = NORMAL._replace(
    backward_share=1,
    clips=7,
    finalists=12,
    row_blocks=tuple((end / 24) ** 1.5 for end in range(1, 25)),
    block_steps=200,
    table_steps=300,
    table_share=1 / 2,
    basis_windows=8,
)
EFFORTS = {"low": LOW, "normal": NORMAL, "high": HIGH}
