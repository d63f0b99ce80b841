"""The reports' plots, as SVG that takes its colours from the page.

They are drawn here because importing matplotlib would take a tenth of a small model's verification.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from markupsafe import Markup

from mlx_assay.tasks.task import Task
from mlx_assay.verify.report.schema import LayerError, Loss

_WIDTH, _HEIGHT = 320, 206
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 306, 22, 170
_MOST_TICKS = 6


class Axis(NamedTuple):
    name: str
    ticks: list[float]
    """The first and the last are its ends."""
    is_log: bool = False

    def share(self, value: float) -> float:
        low, high, at = (math.log(x) if self.is_log else x for x in (self.ticks[0], self.ticks[-1], value))
        return (at - low) / (high - low)


def _linear(name: str, values: Sequence[float], least_step: float = 0) -> Axis:
    low, high = min(values), max(values)
    rough = max((high - low or abs(high) or 1) / (_MOST_TICKS - 1), least_step)
    decade = 10 ** math.floor(math.log10(rough))
    step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= rough)
    first = math.floor(low / step)
    return Axis(name, [step * at for at in range(first, max(math.ceil(high / step), first + 1) + 1)])


def _logarithmic(name: str, values: Sequence[float]) -> Axis:
    low, high = min(values), max(values)
    first, last = math.floor(math.log10(low)), math.floor(math.log10(high)) + 1
    if high > 50 * low:
        step = math.ceil((last - first) / (_MOST_TICKS - 1))
        return Axis(name, [10.0**power for power in range(first, last + step, step)], True)
    ticks = [factor * 10.0**power for power in range(first - 1, last + 1) for factor in (1, 2, 5)]
    start, stop = max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick > high)
    return Axis(name, [tick for tick in ticks if start <= tick <= stop], True)


@dataclass
class Plot:
    across: Axis
    up: Axis
    _marks: list[str] = field(default_factory=list)
    _legend: dict[str, str] = field(default_factory=dict)

    def line(self, points: Sequence[tuple[float, float]], colour: str, label: str = "") -> None:
        path = " ".join(f"{self._x(x)},{self._y(y)}" for x, y in points)
        self._marks.append(f'<polyline points="{path}" fill="none" stroke="var(--{colour})"/>')
        if label:
            self._legend[label] = colour

    def dot(self, x: float, y: float, colour: str, radius: float, label: str = "") -> None:
        x, y = self._x(x), self._y(y)
        self._marks.append(f'<circle cx="{x}" cy="{y}" r="{radius}" fill="var(--{colour})"/>')
        if label:
            self._marks.append(_text(x + 6, y - 4, label, "start"))

    def bar(self, start: float, stop: float, height: float) -> None:
        path = f"M{self._x(start)},{_BOTTOM}V{self._y(height)}H{self._x(stop)}V{_BOTTOM}"
        self._marks.append(f'<path d="{path}" fill="var(--one)" stroke="var(--paper)"/>')

    def svg(self) -> Markup:
        frame = [_text((_LEFT + _RIGHT) / 2, _HEIGHT - 4, self.across.name, "middle")]
        title = _text(-(_TOP + _BOTTOM) / 2, 10, self.up.name, "middle")
        frame.append(f'<g transform="rotate(-90)">{title}</g>')
        frame += [_text(self._x(tick), _BOTTOM + 15, f"{tick:g}", "middle") for tick in self.across.ticks]
        for tick in self.up.ticks:
            frame.append(f'<path d="M{_LEFT},{self._y(tick)}H{_RIGHT}" stroke="var(--line)"/>')
            frame.append(_text(_LEFT - 6, self._y(tick) + 3, f"{tick:g}", "end"))
        for at, (label, colour) in enumerate(reversed(self._legend.items())):
            frame.append(_text(_RIGHT - 84 * at, 11, f"● {label}", "end", colour))
        label = f"{self.up.name} by {self.across.name}"
        start = f'<svg role="img" aria-label="{label}" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-size="10">'
        # No text of a user or a model is ever drawn.
        return Markup("".join([start, *frame, *self._marks, "</svg>"]))

    def _x(self, value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * self.across.share(value), 1)

    def _y(self, value: float) -> float:
        return round(_BOTTOM + (_TOP - _BOTTOM) * self.up.share(value), 1)


def _text(x: float, y: float, text: str, anchor: str, colour: str = "ink") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="var(--{colour})">{text}</text>'


def error_by_layer(layers: Sequence[LayerError]) -> Markup:
    colours = {"accumulated": "one", "alone": "two", "conversion": "soft"}
    series = {name: [(row.layer, y) for row in layers if (y := getattr(row, name))] for name in colours}
    if not series["alone"]:
        del series["accumulated"]
    errors = [error for points in series.values() for _, error in points]
    plot = Plot(
        _linear("layer", [row.layer for row in layers], 1), _logarithmic("relative error", errors or [1])
    )
    for name, points in series.items():
        plot.line(points, colours[name], name if points else "")
        for point in points:
            plot.dot(*point, colours[name], 1.8)
    return plot.svg()


def kl_distribution(loss: Loss, task: Task) -> Markup:
    bins = [(float(edge), float(edge) * 10 ** (1 / 3), count) for edge, count in loss.histogram.items()]
    across = _logarithmic(task.loss, [edge for start, stop, _ in bins for edge in (start, stop)])
    plot = Plot(across, _linear(task.items, [0, *loss.histogram.values()], 1))
    for each in bins:
        plot.bar(*each)
    if loss.kl >= across.ticks[0]:
        plot.line([(loss.kl, 0), (loss.kl, plot.up.ticks[-1])], "two", "mean")
    return plot.svg()


def kl_by_position(loss: Loss) -> Markup:
    spans = [[int(end) for end in part.name.split("–")] for part in loss.by_position]
    kls = [part.kl for part in loss.by_position]
    plot = Plot(_linear("position in the window", [0, spans[-1][1] + 1], 1), _linear("mean KL", [0, *kls]))
    for (first, last), kl in zip(spans, kls, strict=True):
        plot.bar(first, last + 1, kl)
    return plot.svg()


def size_against_kl(
    points: Sequence[tuple[int, float, float, tuple[float, float], bool]], measure: str
) -> Markup:
    """For each folder: its number, megabytes, KL and interval, and whether it is a best trade-off."""
    kls = [value for _, _, kl, interval, _ in points for value in (kl, *interval)]
    up = (_logarithmic if min(kls) > 0 else _linear)(measure, kls)
    plot = Plot(_linear("size, MB", [size for _, size, *_ in points]), up)
    plot.line(sorted((size, kl) for _, size, kl, _, is_best in points if is_best), "one")
    for number, size, kl, interval, is_best in points:
        colour = "one" if is_best else "soft"
        plot.line([(size, end) for end in interval], colour)
        plot.dot(size, kl, colour, 3.5 if is_best else 2.5, str(number))
    return plot.svg()
