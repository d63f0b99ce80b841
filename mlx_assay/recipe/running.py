"""Turn a recipe and the flags of `mlx-assay run` into the workflow's arguments."""

import difflib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_assay.errors import InputError
from mlx_assay.recipe.reading import read_recipe
from mlx_assay.recipe.schema import Publishing, Recipe, Variant
from mlx_assay.workflow import Destination, FolderSpec, MadeSet, make_sets


def run_recipe(
    name: str,
    output: Path,
    *,
    variants: Sequence[str],
    source: str | None,
    repo: str | None,
    public: bool,
    dry_run: bool,
    trust_remote_code: bool,
    context: str | None = None,
) -> MadeSet:
    recipe = read_recipe(name, source)
    chosen = _chosen(recipe, variants, trust_remote_code)
    specs = {label: _spec(variant, trust_remote_code, context) for label, variant in recipe.variants.items()}
    destination = _destination(recipe.publish, repo, public, dry_run)
    [made] = make_sets(
        [recipe.source], output, specs, chosen, revision=recipe.revision, destination=destination
    )
    return made


def _chosen(recipe: Recipe, names: Sequence[str], trust_remote_code: bool) -> list[str]:
    """The variants to make, spelt as in the recipe. With no `names`, that is all of them."""
    known = {name.lower(): name for name in recipe.variants}
    for name in names:
        if name.lower() not in known:
            [nearest] = difflib.get_close_matches(name, recipe.variants, n=1, cutoff=0)
            raise InputError(f"The recipe has no variant {name!r}. The nearest is {nearest}.")
    chosen = list(dict.fromkeys(known[name.lower()] for name in names or known))
    for name in chosen:
        if recipe.variants[name].trust_remote_code and not trust_remote_code:
            raise InputError(
                f"The variant {name} runs the checkpoint's own code. Read it, then add --trust-remote-code."
            )
    return chosen


def _spec(variant: Variant, trust_remote_code: bool, context: str | None) -> FolderSpec:
    # A recipe may have been downloaded with a model, so only the command's flag grants trust.
    spec = variant.spec
    options = replace(spec.options, trust_remote_code=trust_remote_code)
    if not (options.context or options.cap_context):
        options = replace(options, context=context)
    return replace(spec, options=options)


def _destination(
    table: Publishing | None, repo: str | None, public: bool, dry_run: bool
) -> Destination | None:
    """The `[publish]` table, overridden by the flags."""
    settings: dict[str, Any] = table.given() if table else {}
    if repo:
        settings["repo"] = repo
    if public:
        if not settings:
            raise InputError("--public has no effect, since nothing is published. Add --repo.")
        settings["public"] = True
    return Destination(**settings, dry_run=dry_run) if settings else None
