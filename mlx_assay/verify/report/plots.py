"""The reports' plots, as SVG that takes its colours from the page."""

import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from mlx_assay.verify.report.schema import LayerError, Loss

# Stand-ins, which become CSS variables so that one plot serves the light page and the dark.
_COLOURS = {"ink": "#000001", "line": "#000002", "one": "#000003", "two": "#000004", "soft": "#000005"}
_INK, _LINE, _ONE, _TWO, _SOFT = _COLOURS.values()
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _LINE,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": _LINE,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}


def error_by_layer(layers: Sequence[LayerError]) -> Markup:
    def draw(axes: Any) -> None:
        series = {"accumulated": _ONE, "alone": _TWO, "conversion": _SOFT}
        for name, colour in series.items():
            points = [(row.layer, getattr(row, name)) for row in layers if getattr(row, name)]
            if points and (name != "accumulated" or any(row.alone for row in layers)):
                axes.plot(*zip(*points, strict=True), ".-", color=colour, label=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if axes.lines:
            _logarithmic(axes)
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.97), ncols=3, handlelength=1.2)

    return _svg(draw, "layer", "relative error")


def kl_distribution(loss: Loss) -> Markup:
    def draw(axes: Any) -> None:
        edges = [float(edge) for edge in loss.histogram]
        # A bin ends at 2.15 times its start, so a bar as wide as its start leaves a small gap.
        axes.bar(edges, list(loss.histogram.values()), width=edges, align="edge", color=_ONE)
        _logarithmic(axes, "x")
        if loss.kl:
            axes.axvline(loss.kl, color=_TWO, label="mean")
            axes.legend(loc="upper left")

    return _svg(draw, "KL, nats", "tokens")


def kl_by_position(loss: Loss) -> Markup:
    def draw(axes: Any) -> None:
        sizes = [part.name.partition("–") for part in loss.by_position]
        edges = [*(int(first) for first, _, _ in sizes), int(sizes[-1][2]) + 1]
        axes.stairs([part.kl for part in loss.by_position], edges, fill=True, color=_ONE)

    return _svg(draw, "position in the window", "mean KL")


def size_against_kl(points: Sequence[tuple[int, float, float, tuple[float, float], bool]]) -> Markup:
    """For each folder: its number, megabytes, KL and interval, and whether it is a best trade-off."""

    def draw(axes: Any) -> None:
        best = sorted((size, kl) for _, size, kl, _, is_best in points if is_best)
        axes.plot([size for size, _ in best], [kl for _, kl in best], color=_ONE, linewidth=1)
        for number, size, kl, interval, is_best in points:
            colour = _ONE if is_best else _SOFT
            axes.plot([size, size], interval, color=colour)
            axes.plot(size, kl, "o" if is_best else "x", color=colour)
            axes.annotate(str(number), (size, kl), xytext=(6, 3), textcoords="offset points")
        if all(kl > 0 for _, _, kl, _, _ in points):
            _logarithmic(axes)

    return _svg(draw, "size, MB", "KL, nats")


def _logarithmic(axes: Any, which: str = "y") -> None:
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 50 * low else (1,), numticks=7))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def _svg(draw: Callable[[Any], None], across: str, up: str) -> Markup:
    with rc_context(_STYLE | {"svg.hashsalt": across}):
        figure = Figure(figsize=(4.2, 2.7))
        axes = figure.add_axes((0.18, 0.17, 0.79, 0.73), xlabel=across, ylabel=up)
        draw(axes)
        text = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    svg = text.getvalue()
    svg = re.sub(r' xmlns(:\w+)?="[^"]*"|(?<=<g) id="[^"]*"', "", svg[svg.index("<svg") :])
    for name, colour in _COLOURS.items():
        svg = svg.replace(colour, f"var(--{name})")
    # No text of a user or a model is ever drawn.
    return Markup(svg.replace("<svg", f'<svg role="img" aria-label="{up} by {across}"', 1))
