from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mlx_assay.cli.conversion_flags import conversion_flags, source_and_options
from mlx_assay.cli.output import json_option, print_json, print_text
from mlx_assay.cli.verify import print_report
from mlx_assay.errors import InputError
from mlx_assay.units import format_bytes

if TYPE_CHECKING:
    from mlx_assay.verify import Report

EXAMPLES = """\b
Examples:
  mlx-assay convert HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 -o out
  mlx-assay convert ./model --bits 4 --rule 'lm_head=8' --rule '*layers.0.*=float'
  mlx-assay convert ./model --max-size 2GB --method calibrated"""


@click.command("convert", epilog=EXAMPLES)
@click.option("-o", "--output", "--mlx-path", "output", default="mlx_model", metavar="DIR", show_default=True)
@conversion_flags
@click.option("--stream", is_flag=True, help="Fetch a Hub source one file at a time, and keep none.")
@click.option("--no-verify", is_flag=True, help="Do not compare the result with PyTorch.")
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
    if upload_repo is not None:
        from mlx_assay.publish.access import check_access

        if no_verify:
            raise InputError("Only a verified folder is uploaded. Leave out --no-verify or --upload-repo.")
        check_access(upload_repo)
    from mlx_assay.convert.api import convert
    from mlx_assay.distributed.ranks import this_rank

    result = convert(source, output, revision=revision, stream=stream, **options)
    if not this_rank().leads:
        return
    report = None if no_verify else _verified(result.folder, stream, options["trust_remote_code"])
    if report and not as_json:
        print_report(report)
    publication = None
    if upload_repo and report and report.passed:
        from mlx_assay.publish import publish

        publication = publish(result.folder, upload_repo)
    if as_json:
        outcome = {
            "report": report and report.model_dump(mode="json"),
            "url": publication and publication.url,
        }
        print_json(asdict(result) | outcome)
    elif publication:
        print_text(f"Published at {publication.url}")
    elif not report:
        size = format_bytes(result.bytes)
        print_text(f"{result.folder}: {size}, {result.bits_per_weight:.2f} bits a weight, not verified")
    if report and not report.passed:
        click.get_current_context().exit(1)


def _verified(folder: Path, stream: bool, trust_remote_code: bool) -> "Report":
    from mlx_assay.verify import verify

    try:
        return verify(folder, stream=stream, trust_remote_code=trust_remote_code)
    except InputError as error:
        raise InputError(f"{folder} is written, and not verified. {error}") from None
