"""`parity.html`: the report as one file that asks nothing of the network."""

import re
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from mlx_assay.log import printable
from mlx_assay.units import format_bytes
from mlx_assay.verify.report import plots
from mlx_assay.verify.report.schema import ModuleWidth, Report


class Cell(NamedTuple):
    text: str
    shade: int
    """From 0 to 100."""


def render(report: Report) -> str:
    def by_width(module: ModuleWidth) -> Cell:
        return Cell(module.width, round(max(0, 9 - module.bits) * 8))

    most = max((module.kl_at_4_bits or 0 for module in report.widths), default=0)

    def by_sensitivity(module: ModuleWidth) -> Cell:
        kl = module.kl_at_4_bits
        return Cell("", 0) if kl is None else Cell(f"{1000 * kl:.3g}", round(60 * (max(kl, 0) / most) ** 0.5))

    return render_template(
        "parity.html",
        report=report,
        widths=_grid(report.widths, by_width) | {"what": "width"},
        sensitivity=_grid(report.widths, by_sensitivity) | {"what": "KL"} if most > 0 else None,
    )


def render_template(name: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("mlx_assay.verify.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "size": format_bytes,
        "figure": _figure,
        "quoted": shlex.quote,
        "percent": lambda value: f"{value:.1%}",
        "token": lambda text: printable(text).replace("\n", "↵").replace("\t", "→"),
    }
    return environment.get_template(name).render(plots=plots, **values)


def _figure(value: float | None, digits: int = 3) -> str:
    return "–" if value is None else f"{value:.{digits}g}"


def _grid(modules: list[ModuleWidth], cell: Callable[[ModuleWidth], Cell]) -> dict[str, Any]:
    """The decoder's layers by module, with equal neighbours as one row, and then all other modules."""
    layers: dict[int, dict[str, Cell]] = {}
    others: dict[tuple[str, Cell], None] = {}
    for module in modules:
        if module.layer is not None:
            layers.setdefault(module.layer, {})[re.split(r"\.\d+\.", module.module, maxsplit=1)[-1]] = cell(
                module
            )
        elif cell(module).text:
            others[re.sub(r"layers\.\d+", "layers.*", module.module), cell(module)] = None
    rows: list[tuple[int, int, dict[str, Cell]]] = []
    for layer, cells in sorted(layers.items()):
        first = rows.pop()[0] if rows and rows[-1][2] == cells else layer
        rows.append((first, layer, cells))
    columns = list(dict.fromkeys(name for cells in layers.values() for name in cells))
    return {"columns": columns, "rows": rows, "others": list(others)}
