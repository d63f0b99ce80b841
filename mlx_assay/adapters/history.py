"""The losses of a training run: `training.json` and `loss.png`."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from mlx_assay.checkpoint.text import check_format, read_json, write_json

HISTORY = "training.json"
PLOT = "loss.png"
FORMAT = 1


@dataclass
class History:
    fingerprint: str
    """Of the model, the examples and the settings."""
    training: list[float] = field(default_factory=list)
    """The loss of each step's batch, in nats a token."""
    validation: list[tuple[int, float]] = field(default_factory=list)
    """Steps taken, and the loss on the held-out examples then."""

    def write(self, folder: Path) -> None:
        from matplotlib.figure import Figure

        write_json(folder / HISTORY, {"format": FORMAT, **asdict(self)})
        figure = Figure(figsize=(6.4, 3.6), layout="constrained")
        axes = figure.subplots()
        axes.plot(
            range(1, len(self.training) + 1), self.training, color="0.7", linewidth=1, label="training batch"
        )
        axes.plot(*zip(*self.validation, strict=True), marker="o", label="validation")
        axes.set(xlabel="Step", ylabel="Loss (nats a token)")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(folder / PLOT, dpi=150)


def read_history(path: Path) -> History | None:
    values = read_json(path) if path.is_file() else {}
    check_format(values.get("format"), FORMAT, path)
    match values:
        case {"fingerprint": str(fingerprint), "training": list(training), "validation": list(validation)}:
            return History(fingerprint, training, validation)
    return None
