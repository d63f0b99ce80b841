from dataclasses import asdict

import click

from mlx_assay.cli.output import json_option, print_json, print_table
from mlx_assay.units import format_bytes

EXAMPLES = """\b
Examples:
  mlx-assay split out --parts 2 -o parts
  mlx-assay split out --memory 64GB,32GB -o parts
  mlx.launch --hostfile hosts.json -- mlx-assay generate parts --prompt Hello"""


@click.command("split", epilog=EXAMPLES)
@click.argument("folder", metavar="DIR")
@click.option("--parts", type=int, metavar="N", help="How many parts, of about equal bytes.")
@click.option(
    "--memory",
    multiple=True,
    metavar="SIZE,...",
    help="The memory that each machine has for weights, in the hosts' order. Parts follow it, and must fit.",
)
@click.option("-o", "--output", required=True, metavar="DIR", help="Gets one subfolder a part.")
@json_option
def command(folder: str, parts: int | None, memory: tuple[str, ...], output: str, as_json: bool) -> None:
    """Cut a folder into layer ranges, one for each machine."""
    from mlx_assay.convert.split import split

    sizes = [size for listed in memory for size in listed.strip(", ").split(",")]
    written = split(folder, output, parts=parts, memory=sizes)
    if as_json:
        print_json([asdict(part) for part in written])
    else:
        rows = [(str(p.folder), f"{p.start} to {p.stop - 1}", format_bytes(p.bytes)) for p in written]
        print_table(("Part", "Layers", "Weights"), rows)
