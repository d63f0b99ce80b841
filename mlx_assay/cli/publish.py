"""`mlx-assay publish`."""

from dataclasses import asdict
from typing import Any

import click

from mlx_assay.cli.output import json_option, print_json, print_table, print_text
from mlx_assay.units import format_bytes

EXAMPLES = """\b
Examples:
  mlx-assay publish out you/SmolLM2-135M-Instruct-4bit --dry-run
  mlx-assay publish out you/SmolLM2-135M-Instruct-4bit --public

Run the same command again to finish an upload that was cut off."""


@click.command("publish", epilog=EXAMPLES)
@click.argument("folder", metavar="DIR")
@click.argument("repo")
@click.option("--public", is_flag=True, help="Let everyone see the repo. Default: a new repo is private.")
@click.option("--pull-request", is_flag=True, help="Open a pull request in place of a commit.")
@click.option("--dry-run", is_flag=True, help="Show the card, the files and the deletions. Needs no login.")
@click.option("--source", help="What to verify against. Default: what the folder was converted from.")
@click.option("--override-gate", is_flag=True, help="Publish without a passing report. The card says so.")
@json_option
def command(folder: str, repo: str, as_json: bool, **settings: Any) -> None:
    """Upload a verified folder to the Hub in one commit, with a model card and its report."""
    from mlx_assay.publish import publish

    result = publish(folder, repo, **settings)
    if as_json:
        print_json(asdict(result))
    elif result.commit:
        print_text(f"{result.url}: {len(result.files)} files, checked at commit {result.commit[:12]}")
    else:
        print_text(f"{result.card}\nA dry run. These files would go to {result.repo}:")
        print_table(("File", "Size"), ((name, format_bytes(size)) for name, size in result.files.items()))
        if result.deleted is None:
            print_text(f"{result.repo} is new or could not be read, so no deletion is listed.")
        for name in result.deleted or ():
            print_text(f"Would delete {name}")
