"""`mlx-assay compare`: rank folders of one source by size and KL."""

from itertools import pairwise
from typing import Any

import click

from mlx_assay.cli.output import json_option, print_json, print_table, print_text
from mlx_assay.cli.verify import probe_flags
from mlx_assay.errors import CheckFailed
from mlx_assay.units import format_bytes

EXAMPLES = """\b
Examples:
  mlx-assay compare out-3bit out-4bit out-8bit -o compare.html
  mlx-assay compare ours theirs --source ./model --text my-documents.txt"""


@click.command("compare", epilog=EXAMPLES)
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@probe_flags
@click.option("-o", "--output", metavar="FILE.html", help="Also write a page with the table and a plot.")
@json_option
def command(folders: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Rank MLX folders of one source by size and KL, and say which differences are real."""
    from mlx_assay.verify import compare

    comparison = compare(folders, **flags)
    if as_json:
        print_json(comparison.model_dump(mode="json"))
    else:
        rows = [
            (
                row.name,
                format_bytes(row.bytes),
                "" if row.kl is None else f"{row.kl:.3g}",
                " to ".join(f"{edge:.3g}" for edge in row.kl_interval or ()),
                "" if row.top1 is None else f"{row.top1:.1%}",
                "best" if row.best else "" if row.conversion_passed else "faulty",
            )
            for row in comparison.folders
        ]
        print_table(("Folder", "Size", comparison.measure, "95%", "Top-1", "Trade-off"), rows)
        ranked = dict.fromkeys(name for pair in comparison.pairs for name in (pair.closer, pair.further))
        neighbours = set(pairwise(ranked))
        for pair in comparison.pairs:
            if (pair.closer, pair.further) in neighbours:
                low, high = pair.interval
                print_text(
                    f"{pair.closer} is closer than {pair.further} by {pair.difference:.3g} "
                    f"({low:.3g} to {high:.3g}): {'real' if pair.real else 'may be chance'}"
                )
    if faulty := [f"{row.name}: {row.verdict}" for row in comparison.folders if not row.conversion_passed]:
        raise CheckFailed("\n".join(faulty))
