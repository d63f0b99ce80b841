"""`mlx-assay convert`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from mlx_assay.cli.conversion_flags import asking_for_context, conversion_flags, sources_and_options
from mlx_assay.cli.output import json_option, print_json, print_text
from mlx_assay.cli.run import report_sets
from mlx_assay.cli.verify import print_report
from mlx_assay.units import format_bytes

EXAMPLES = """\b
Examples:
  mlx-assay convert HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 --effort low -o out
  mlx-assay convert ./model --bits 4 --rule 'lm_head=8' --rule '*layers.0.*=float'
  mlx-assay convert ./model --max-kl 0.05
  mlx-assay convert ./model --fit 16GB --context 32k --effort low
  mlx-assay convert ./one ./another --bits 4,6,8 -o models"""


@click.command("convert", epilog=EXAMPLES)
@click.option("-o", "--output", "--mlx-path", "output", default="mlx_model", metavar="DIR", show_default=True)
@conversion_flags
@click.option(
    "--max-kl",
    type=float,
    metavar="X",
    help="Make the smallest folder within this KL. With a width, it is the limit that the folder must pass.",
)
@click.option("--replace", is_flag=True, help="Replace a folder that we wrote, once the new one is whole.")
@click.option("--stream", is_flag=True, help="Fetch a Hub source one file at a time, and keep none.")
@click.option(
    "--no-verify", is_flag=True, help="Do not compare the result with PyTorch, or a merge with PEFT."
)
@click.option("--upload-repo", metavar="REPO", help="Publish what passes. A set takes {model} and {variant}.")
@json_option
def command(
    output: str,
    max_kl: float | None,
    replace: bool,
    stream: bool,
    no_verify: bool,
    upload_repo: str | None,
    as_json: bool,
    revision: str | None,
    **flags: Any,
) -> None:
    """Write an MLX folder from a Hub id or a folder, and verify it.

    With several sources or widths, -o is the parent of a folder for each.
    """
    sources, widths = sources_and_options(**flags)
    from mlx_assay.workflow import Destination, FolderSpec, MadeFolder, MadeSet, make_folder, make_sets

    destination = None if upload_repo is None else Destination(upload_repo)
    settings: dict[str, Any] = {"revision": revision, "stream": stream, "destination": destination}

    def specs(context: str | None) -> list[FolderSpec]:
        return [
            FolderSpec.of(options | {"context": context}, max_kl, verifies=not no_verify, replaces=replace)
            for options in widths
        ]

    def make_several(context: str | None) -> list[MadeSet]:
        variants = {spec.name: spec for spec in specs(context)}
        return make_sets(sources, Path(output), variants, list(variants), **settings)

    def make(context: str | None) -> MadeFolder | None:
        on_report = (lambda _: None) if as_json else print_report
        return make_folder(sources[0], output, specs(context)[0], on_report=on_report, **settings)

    if len(sources) * len(widths) > 1:
        sets = asking_for_context(make_several, flags["context"])
        if as_json:
            print_json({"sets": [asdict(each) for each in sets]})
        report_sets(sets, quietly=as_json)
        return
    made = asking_for_context(make, flags["context"])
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
