from dataclasses import asdict
from typing import Any

import click

from mlx_assay.cli.conversion_flags import conversion_flags, source_and_options
from mlx_assay.cli.output import json_option, print_json, print_text
from mlx_assay.progress import format_bytes

EXAMPLES = """\b
Examples:
  mlx-assay convert HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 -o out
  mlx-assay convert ./model --bits 4 --rule 'lm_head=8' --rule '*layers.0.*=float'
  mlx-assay convert ./model --max-size 2GB --method calibrated"""


@click.command("convert", epilog=EXAMPLES)
@click.option("-o", "--output", "--mlx-path", "output", default="mlx_model", metavar="DIR", show_default=True)
@conversion_flags
@click.option("--no-verify", is_flag=True, help="Do not compare the result with PyTorch.")
@json_option
def command(output: str, no_verify: bool, as_json: bool, revision: str | None, **flags: Any) -> None:
    """Write an MLX folder from a Hub id or a folder, and verify it."""
    source, options = source_and_options(**flags)
    from mlx_assay.convert import convert

    result = convert(source, output, revision=revision, **options)
    if as_json:
        print_json(asdict(result))
    else:
        print_text(
            f"{result.folder}: {format_bytes(result.bytes)}, {result.bits_per_weight:.2f} bits a weight"
        )
