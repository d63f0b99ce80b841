"""A folder for each variant of each source, the page that compares them, and cards that link them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from mlx_assay.checkpoint.locate import open_source
from mlx_assay.checkpoint.source import Source
from mlx_assay.convert.record import read_record
from mlx_assay.convert.sources import require_context
from mlx_assay.disk import user_path
from mlx_assay.distributed.ranks import this_rank
from mlx_assay.errors import CheckFailed, ContextNeeded, InputError
from mlx_assay.log import logger, notice

if TYPE_CHECKING:
    from mlx_assay.verify import Report

from mlx_assay.workflow.folder import NotVerified, checked, verification, writable_repos, written_folder
from mlx_assay.workflow.spec import Destination, FolderSpec


@dataclass
class Outcome:
    source: str
    variant: str
    folder: Path
    status: Literal["written", "passed", "published", "failed", "error"] = "error"
    """`written` is not verified. `failed` is a check's verdict. `error` is bad input or a refusal."""
    bytes: int | None = None
    kl: float | None = None
    measure: str = "KL"
    """The task's loss, which `kl` holds."""
    grade: str | None = None
    url: str | None = None
    problem: str | None = None
    unchecked: bool = False
    """Whether the error is that the folder's checks could not run."""

    def take_figures(self, report: "Report") -> None:
        self.bytes, self.kl, self.grade = report.bytes, report.graded_loss, report.grade
        self.measure = report.kind.title

    @contextmanager
    def noting_problem(self) -> Iterator[None]:
        try:
            yield
        except (CheckFailed, InputError) as error:
            logger.debug("The traceback:", exc_info=True)
            self.status = "failed" if isinstance(error, CheckFailed) else "error"
            self.problem, self.unchecked = str(error), isinstance(error, NotVerified)
            notice(f"{self.folder.name}: {error}")


@dataclass(frozen=True)
class MadeSet:
    variants: list[Outcome]
    comparison: Path | None


def make_sets(
    sources: Sequence[str],
    output: Path,
    variants: Mapping[str, FolderSpec],
    chosen: Sequence[str],
    *,
    revision: str | None = None,
    stream: bool = False,
    destination: Destination | None = None,
) -> list[MadeSet]:
    """Make `output/MODEL-VARIANT` for each source and chosen variant. One that fails stops no other."""
    if this_rank().size > 1:
        raise InputError("A set is made on one machine. To share the work, convert one folder at a time.")
    if revision and len(sources) > 1:
        raise InputError("--revision names a commit of one repo. Give one source with it.")
    if destination and not all(variants[name].verifies for name in chosen):
        raise InputError("Only a verified folder is uploaded. Leave out --no-verify or --upload-repo.")
    output, unopened = user_path(output), []
    opened: dict[str, Source] = {}
    for source in sources:
        try:
            # Every variant comes from this one commit, even if the branch moves meanwhile.
            files = open_source(source, revision)
        except InputError as error:
            if len(sources) == 1:
                raise
            notice(f"{source}: {error}")
            folders = {name: output / f"{Path(source).name}-{name}" for name in chosen}
            unopened.append(
                MadeSet([Outcome(source, *item, problem=str(error)) for item in folders.items()], None)
            )
        else:
            _add_source(opened, files)
    repos = _repos(destination, list(opened), list(variants), chosen) if destination else {}
    for files in opened.values():
        _require_contexts(files, [variants[name] for name in chosen])

    made = []
    for model, files in opened.items():
        folders = {name: output / f"{model}-{name}" for name in variants}
        outcomes = [Outcome(files.id, name, folders[name]) for name in chosen]
        _make(outcomes, files, {name: replace(spec, variant=name) for name, spec in variants.items()}, stream)
        # The page and the cards cover the whole set, so they keep the variants that earlier runs made.
        unverified = {outcome.variant for outcome in outcomes if outcome.grade is None}
        present = [name for name in variants if name not in unverified and _is_from(folders[name], files)]
        if destination:
            _publish(outcomes, destination, {folders[name]: repos[model, name] for name in present})
        page = _compare({folders[name]: variants[name] for name in present}, output / f"{model}-compare.html")
        made.append(MadeSet(outcomes, page))
    return made + unopened


def _add_source(opened: dict[str, Source], files: Source) -> None:
    from mlx_assay.verify.report.schema import SourceName

    model = SourceName.of(files.id, None).id.rpartition("/")[2]
    # A Mac's disk and the Hub both ignore letter case.
    twin = next((other for name, other in opened.items() if name.lower() == model.lower()), None)
    if twin is None:
        opened[model] = files
    elif twin.id != files.id:
        raise InputError(f"{twin.id} and {files.id} would share their folders. Give each an -o of its own.")


def _require_contexts(files: Source, specs: Sequence[FolderSpec]) -> None:
    for spec in specs:
        try:
            require_context(files, spec.options)
        except ContextNeeded:
            raise
        except InputError:
            logger.debug("This comes again when the variant is made:", exc_info=True)


def _make(outcomes: Sequence[Outcome], files: Source, specs: Mapping[str, FolderSpec], stream: bool) -> None:
    for number, outcome in enumerate(outcomes, 1):
        notice(f"Variant {number} of {len(outcomes)}: {outcome.folder.name}")
        with outcome.noting_problem():
            made = written_folder(files.id, outcome.folder, specs[outcome.variant], files.revision, stream)
            assert made
            outcome.bytes, outcome.status = made.conversion.bytes, "written"
    written = [(each, specs[each.variant]) for each in outcomes if each.status == "written"]
    if not (unchecked := [(outcome, spec) for outcome, spec in written if spec.verifies]):
        return
    from mlx_assay.verify.api import verifying_in_turn

    with verifying_in_turn(unchecked[0][1].options.trust_remote_code) as queue:
        waiting = [verification(outcome.folder, spec, stream, queue) for outcome, spec in unchecked]
        for (outcome, spec), verify in zip(unchecked, waiting, strict=True):
            notice(f"Checking {outcome.folder.name}")
            with outcome.noting_problem():
                report = checked(outcome.folder, spec, outcome.take_figures, verify)
                if not report.passed:
                    raise CheckFailed(report.verdict)
                outcome.status = "passed"


def _publish(outcomes: Sequence[Outcome], destination: Destination, repos: Mapping[Path, str]) -> None:
    """After all are made, so that each card links to those that passed and to no other."""
    from mlx_assay.publish import publish
    from mlx_assay.publish.card import Sibling
    from mlx_assay.publish.repo import readable_repo
    from mlx_assay.verify import read_report

    passed = {outcome.folder: outcome for outcome in outcomes if outcome.status == "passed"}
    earlier = repos.keys() - {outcome.folder for outcome in outcomes}
    siblings = []
    for folder, repo in repos.items():
        is_own = list(repos.values()).count(repo) == 1
        if folder in passed or (folder in earlier and is_own and readable_repo(repo)):
            with suppress(InputError):
                if (report := read_report(folder)) and report.passed:
                    siblings.append(Sibling(repo, report))
    for folder, outcome in passed.items():
        with outcome.noting_problem():
            settings = vars(replace(destination, repo=repos[folder]))
            outcome.url = publish(folder, **settings, siblings=siblings).url
            outcome.status = "published" if outcome.url else "passed"


def _repos(
    pattern: Destination, models: Sequence[str], variants: Sequence[str], chosen: Sequence[str]
) -> dict[tuple[str, str], str]:
    """The repo of each model and variant. Access is checked for the chosen variants."""
    from mlx_assay.publish.repo import repo_name

    for placeholder in re.findall(r"\{[^{}]*\}", pattern.repo):
        if placeholder.lower() not in ("{model}", "{variant}"):
            raise InputError(f"The repo pattern cannot hold {placeholder}. Use {{model}} and {{variant}}.")
    text = re.sub(r"\{\w+\}", lambda placeholder: placeholder[0].lower(), pattern.repo)
    repos = {
        (model, name): repo_name(text.replace("{variant}", name).replace("{model}", model))
        for model in models
        for name in variants
    }
    wanted = [key for key in repos if key[1] in chosen]
    for word, count in (("variant", len(chosen)), ("model", len(models))):
        if wanted and count > 1 and f"{{{word}}}" not in text:
            raise InputError(
                f"Every {word} would go to {repos[wanted[0]]}. Put {{{word}}} in the repo pattern."
            )
    if not wanted:
        return {}
    # The Hub's answer has the account, where the pattern leaves it out.
    owner = writable_repos(pattern, [repos[key] for key in wanted])[0].rpartition("/")[0]
    return {key: repo if "/" in repo or not owner else f"{owner}/{repo}" for key, repo in repos.items()}


def _is_from(folder: Path, source: Source) -> bool:
    with suppress(InputError):
        if record := read_record(folder):
            return (record.source, record.revision) == (source.id, source.revision)
    return False


def _compare(folders: Mapping[Path, FolderSpec], page: Path) -> Path | None:
    if not folders:
        return None
    from mlx_assay.verify import compare

    # The first variant's probes are used, because the reference has run on them already.
    first = next(iter(folders.values()))
    given = {name: first.gates.get(name) for name in ("text", "image", "audio")}
    try:
        compare(list(folders), output=page, trust_remote_code=first.options.trust_remote_code, **given)
    except (CheckFailed, InputError) as error:
        notice(f"Note: the variants are not compared. {error}")
        return None
    return page
