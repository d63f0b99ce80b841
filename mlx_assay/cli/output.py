"""What commands print on stdout."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import click

from mlx_assay.log import printable

OWES_JSON = "mlx_assay.owes_json"
"""In the context's `meta`: `--json` was given, and its one value is not printed yet."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value on stdout.")


def print_json(value: Any) -> None:
    if context := click.get_current_context(silent=True):
        context.meta[OWES_JSON] = False
    click.echo(json.dumps(value, indent=2, default=str))


def print_text(text: str) -> None:
    click.echo(printable(text))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column holds names, and the others figures."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console().print(table)
