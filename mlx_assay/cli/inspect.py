"""`mlx-assay inspect`."""

from typing import Any

import click

from mlx_assay.cli.conversion_flags import conversion_flags, sources_and_options
from mlx_assay.cli.output import json_option, print_json, print_table, print_text
from mlx_assay.errors import InputError
from mlx_assay.units import format_bytes

EXAMPLES = """\b
Examples:
  mlx-assay inspect microsoft/Phi-3.5-MoE-instruct --bits 4 --experts-only
  mlx-assay inspect ./model --bits 3 --rule 'attention=6' --json"""


@click.command("inspect", epilog=EXAMPLES)
@conversion_flags
@json_option
def command(as_json: bool, revision: str | None, **flags: Any) -> None:
    """Show what `convert` would write, without downloading the weights."""
    [source, *others], [options, *more] = sources_and_options(**flags)
    if others or more:
        raise InputError("`inspect` shows one folder. Give one source and one width.")
    from mlx_assay.convert.api import plan_job
    from mlx_assay.convert.job import summarize
    from mlx_assay.convert.options import Options

    plan = summarize(plan_job(source, revision, Options(**options)))
    if as_json:
        print_json(plan)
        return
    task = f" for {plan['task']}" if plan["task"] else ""
    print_text(f"{source}: {plan['model_type']}{task}, {plan['parameters']:,} parameters\n")
    print_table(
        ("Module", "Count", "Width", "Size"),
        (
            (row["module"], str(row["count"]), row["width"], format_bytes(row["bytes"]))
            for row in plan["modules"]
        ),
    )
    print_text(f"\nOutput: {format_bytes(plan['bytes'])}, {plan['bits_per_weight']:.2f} bits a weight")
    if plan["task"]:
        print_text(f"Memory to run it: about {format_bytes(plan['memory_bytes'])}")
    elif plan["macs"]:
        _print_memory(plan)
    for note in plan["notes"]:
        print_text(f"Note: {note}")


def _print_memory(plan: dict[str, Any]) -> None:
    print_text(
        f"Memory to run it: about {format_bytes(plan['memory_bytes'])} at {plan['context_tokens']:,} tokens "
        f"(up to {format_bytes(plan['cache_bytes_per_token'])} of cache a token)"
    )
    fitting = [mac for mac in plan["macs"] if mac["fits"]]
    if not fitting:
        print_text("It fits no single Mac at that length.")
    for mac in fitting:
        is_last = mac["longest_context"] == fitting[-1]["longest_context"]
        memory = f"{mac['memory_gb']} GB{' or more' * is_last}"
        print_text(f"It fits a Mac with {memory}, up to {mac['longest_context']:,} tokens")
        if is_last:
            break
