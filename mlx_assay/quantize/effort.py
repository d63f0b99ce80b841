"""What each `--effort` spends: how much text it reads, and how hard it searches."""

from typing import NamedTuple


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
    changes_basis: bool = False

    def sample(self, windows: list[list[int]]) -> list[list[int]]:
        """Evenly spread over the text."""
        count = min(self.windows or len(windows), len(windows))
        return [windows[index * len(windows) // count][: self.length] for index in range(count)]


LOW = Effort(windows=32, length=128, backward_share=0, clips=3, finalists=2)
NORMAL = Effort(windows=None, length=None, backward_share=0.35, clips=5, finalists=6)
HIGH = Effort(windows=None, length=None, backward_share=1, clips=7, finalists=12, changes_basis=True)
EFFORTS = {"low": LOW, "normal": NORMAL, "high": HIGH}
