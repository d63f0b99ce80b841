"""`mlx-assay run`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mlx_assay.cli.conversion_flags import asking_for_context, context_option
from mlx_assay.cli.output import json_option, print_json, print_table, print_text
from mlx_assay.errors import CheckFailed, InputError
from mlx_assay.units import format_bytes

if TYPE_CHECKING:
    from mlx_assay.workflow.sets import MadeSet, Outcome

EXAMPLES = """\b
Examples:
  mlx-assay run smollm2-quick
  mlx-assay run my-recipe.toml --variant 4bit --repo 'you/{model}-{variant}'
  mlx-assay run out/recipe.toml -o again

Run the same command again to go on after a stop. What is up to date is skipped."""


def _list_recipes(context: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked:
        from mlx_assay.recipe.reading import SHIPPED, shipped_names

        for name in shipped_names():
            print_text(f"{name:16}{SHIPPED / name}.toml")
        context.exit()


@click.command("run", epilog=EXAMPLES)
@click.argument("recipe")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), default="mlx_models", metavar="DIR", show_default=True
)
@click.option("--variant", "variants", multiple=True, metavar="NAME", help="Make only these.")
@click.option("--source", help="A Hub id or a folder, in place of the recipe's source and revision.")
@click.option("--repo", metavar="PATTERN", help="Publish here. {model} and {variant} stand for those names.")
@click.option("--public", is_flag=True, help="Let everyone see the repos.")
@click.option("--dry-run", is_flag=True, help="Convert and verify, but upload nothing. Needs no login.")
@context_option
@click.option("--trust-remote-code", is_flag=True, help="Let the checkpoint's own Python code run.")
@click.option(
    "--list", is_flag=True, expose_value=False, callback=_list_recipes, help="Show the shipped recipes."
)
@json_option
def command(recipe: str, output: Path, as_json: bool, context: str | None, **settings: Any) -> None:
    """Convert, verify and publish a recipe's variants. RECIPE is a TOML file or a shipped recipe's name."""
    from mlx_assay.recipe.running import run_recipe

    result = asking_for_context(lambda given: run_recipe(recipe, output, context=given, **settings), context)
    if as_json:
        print_json(asdict(result))
    report_sets([result], quietly=as_json)


def report_sets(sets: "list[MadeSet]", *, quietly: bool) -> None:
    """Print a table of the folders, and raise if one is not done."""
    outcomes = [outcome for made in sets for outcome in made.variants]

    def name(outcome: "Outcome") -> str:
        return outcome.folder.name if len(sets) > 1 else outcome.variant

    if not quietly:
        measures = {outcome.measure for outcome in outcomes if outcome.kl is not None} or {"KL"}
        rows = (
            (
                name(outcome),
                "" if outcome.bytes is None else format_bytes(outcome.bytes),
                "" if outcome.kl is None else format(outcome.kl, ".4f" if outcome.measure == "KL" else ".2g"),
                outcome.grade or "",
                outcome.status,
            )
            for outcome in outcomes
        )
        print_table(
            ("Variant", "Size", measures.pop() if len(measures) == 1 else "Loss", "Grade", "Result"), rows
        )
        for outcome in outcomes:
            print_text(f"{name(outcome)}: {outcome.problem or outcome.url or outcome.folder}")
        for made in sets:
            if made.comparison:
                print_text(f"Compared in {made.comparison}")
    if unfinished := [outcome for outcome in outcomes if outcome.problem]:
        # As in `verify`, a check that could not run outranks one that failed.
        has_failed = any(outcome.status == "failed" for outcome in unfinished)
        kind = CheckFailed if has_failed and not any(each.unchecked for each in unfinished) else InputError
        raise kind(f"These variants are not done: {', '.join(map(name, unfinished))}.")
