"""Make each variant of a recipe, publish those that pass, and compare them."""

import difflib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlx_assay.checkpoint.locate import open_source
from mlx_assay.checkpoint.source import Source
from mlx_assay.convert.record import read_record
from mlx_assay.disk import user_path
from mlx_assay.errors import CheckFailed, InputError
from mlx_assay.log import notice
from mlx_assay.publish import publish
from mlx_assay.publish.access import check_access, repo_name
from mlx_assay.recipe.reading import read_recipe
from mlx_assay.recipe.schema import Publishing, Recipe, Variant
from mlx_assay.recipe.variant import make_variant
from mlx_assay.verify import compare
from mlx_assay.verify.report.schema import SourceName


@dataclass
class Outcome:
    variant: str
    folder: Path
    status: Literal["passed", "published", "failed", "error"] = "error"
    """`failed` is a check's verdict, and `error` is bad input or a refusal by the Hub."""
    bytes: int | None = None
    kl: float | None = None
    url: str | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Run:
    variants: list[Outcome]
    comparison: Path | None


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
) -> Run:
    recipe = read_recipe(name, source)
    chosen = _chosen(recipe, variants, trust_remote_code)
    publishing = _publishing(recipe.publish, repo, public)
    # Every variant comes from this one commit, even if the branch moves meanwhile.
    opened = open_source(recipe.source, recipe.revision)
    model = SourceName.of(opened.id, None).id.rpartition("/")[2]
    repos = _repos(publishing, model, list(chosen), dry_run) if publishing else {}

    folders = {label: user_path(output) / f"{model}-{label}" for label in recipe.variants}
    outcomes = [Outcome(label, folders[label]) for label in chosen]
    for number, outcome in enumerate(outcomes, 1):
        label, folder = outcome.variant, outcome.folder
        notice(f"Variant {number} of {len(outcomes)}: {label}")
        try:
            report = make_variant(opened.id, opened.revision, label, chosen[label], folder)
            outcome.bytes, outcome.kl = report.bytes, report.loss.kl if report.loss else None
            if not report.passed:
                raise CheckFailed(report.verdict)
            if publishing:
                outcome.url = publish(folder, repos[label], dry_run=dry_run, **publishing.given("repo")).url
            outcome.status = "published" if outcome.url else "passed"
        except (CheckFailed, InputError) as error:
            outcome.status = "failed" if isinstance(error, CheckFailed) else "error"
            outcome.problem = str(error)
            notice(f"{label}: {error}")
    # The page is the whole recipe's, so it keeps the variants that earlier runs made.
    unverified = {outcome.folder for outcome in outcomes if outcome.bytes is None}
    made = {
        folders[label]: variant
        for label, variant in recipe.variants.items()
        if folders[label] not in unverified and _is_from(folders[label], opened)
    }
    return Run(outcomes, _compare(made, user_path(output) / f"{model}-compare.html", trust_remote_code))


def _is_from(folder: Path, source: Source) -> bool:
    with suppress(InputError):
        if record := read_record(folder):
            return (record.source, record.revision) == (source.id, source.revision)
    return False


def _chosen(recipe: Recipe, names: Sequence[str], trust_remote_code: bool) -> dict[str, Variant]:
    known = {name.lower(): name for name in recipe.variants}
    for name in names:
        if name.lower() not in known:
            [nearest] = difflib.get_close_matches(name, recipe.variants, n=1, cutoff=0)
            raise InputError(f"The recipe has no variant {name!r}. The nearest is {nearest}.")
    chosen = {known[name.lower()]: recipe.variants[known[name.lower()]] for name in names or known}
    for name, variant in chosen.items():
        # A recipe may have been downloaded with a model, so its own word is not enough.
        if variant.trust_remote_code and not trust_remote_code:
            raise InputError(
                f"The variant {name} runs the checkpoint's own code. Read it, then add --trust-remote-code."
            )
        variant.trust_remote_code = trust_remote_code
    return chosen


def _publishing(table: Publishing | None, repo: str | None, public: bool) -> Publishing | None:
    settings = (table.given() if table else {}) | ({"repo": repo} if repo else {})
    if public and not settings:
        raise InputError("--public has no effect, since nothing is published. Add --repo.")
    return Publishing.model_validate(settings | ({"public": True} if public else {})) if settings else None


def _repos(publishing: Publishing, model: str, variants: list[str], dry_run: bool) -> dict[str, str]:
    for placeholder in re.findall(r"\{[^{}]*\}", publishing.repo):
        if placeholder.lower() not in ("{model}", "{variant}"):
            raise InputError(f"The repo pattern cannot hold {placeholder}. Use {{model}} and {{variant}}.")
    pattern = re.sub(r"\{\w+\}", lambda placeholder: placeholder[0].lower(), publishing.repo)
    names = [repo_name(pattern.replace("{variant}", name).replace("{model}", model)) for name in variants]
    if len(set(names)) < len(names):
        raise InputError(f"Every variant would go to {names[0]}. Put {{variant}} in the repo pattern.")
    if not dry_run:
        names = check_access(*names, pull_request=publishing.pull_request)
    return dict(zip(variants, names, strict=True))


def _compare(verified: dict[Path, Variant], page: Path, trusted: bool) -> Path | None:
    if not verified:
        return None
    # On the first variant's probes, for which the reference has run already.
    first = next(iter(verified.values()))
    text, image = first.gates.text, first.gates.image
    try:
        compare(list(verified), text=text, image=image, output=page, trust_remote_code=trusted)
    except (CheckFailed, InputError) as error:
        notice(f"Note: the variants are not compared. {error}")
        return None
    return page
