"""`mlx-assay convert`."""

from dataclasses import asdict
from typing import Any

import click

from mlx_assay.cli.conversion_flags import asking_for_context, conversion_flags, source_and_options
from mlx_assay.cli.output import json_option, print_json, print_text
from mlx_assay.cli.verify import print_report
from mlx_assay.units import format_bytes

EXAMPLES = """\b
Examples:
  mlx-assay convert HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 -o out
  mlx-assay convert ./model --bits 4 --rule 'lm_head=8' --rule '*layers.0.*=float'
  mlx-assay convert ./model --max-size 2GB --method calibrated"""


@click.command("convert", epilog=EXAMPLES)
@click.option("-o", "--output", "--mlx-path", "output", default="mlx_model", metavar="DIR", show_default=True)
@conversion_flags
@click.option("--stream", is_flag=True, help="Fetch a Hub source one file at a time, and keep none.")
@click.option(
    "--no-verify", is_flag=True, help="Do not compare the result with PyTorch, or a merge with PEFT."
)
@click.option("--upload-repo", metavar="REPO", help="Publish the folder there, if it passes.")
@json_option
def command(
    output: str,
    stream: bool,
    no_verify: bool,
    upload_repo: str | None,
    as_json: bool,
    revision: str | None,
    **flags: Any,
) -> None:
    """Write an MLX folder from a Hub id or a folder, and verify it."""
    source, options = source_and_options(**flags)
    from mlx_assay.convert.options import Options
    from mlx_assay.workflow import Destination, FolderSpec, MadeFolder, make_folder

    def make(context: str | None) -> MadeFolder | None:
        return make_folder(
            source,
            output,
            FolderSpec(Options(**options, context=context), verifies=not no_verify),
            revision=revision,
            stream=stream,
            destination=None if upload_repo is None else Destination(upload_repo),
            on_report=(lambda _: None) if as_json else print_report,
        )

    made = asking_for_context(make, options.pop("context"))
    if made is None:
        return
    result, report = made.conversion, made.report
    if as_json:
        print_json(asdict(result) | {"report": report and report.model_dump(mode="json"), "url": made.url})
    elif made.url:
        print_text(f"Published at {made.url}")
    elif not report:
        size = format_bytes(result.bytes)
        print_text(f"{result.folder}: {size}, {result.bits_per_weight:.2f} bits a weight, not verified")
    if report and not report.passed:
        click.get_current_context().exit(1)
