"""From a source to a published folder: the only place where the steps are joined.

`make_folder` takes one folder through them: plan, check a merge against PEFT, write, verify, profile the KV
cache, publish. `make_set` calls it for each variant of one source, and compares the results.

Each step imports its package when it runs, so an unverified conversion loads neither PyTorch nor pydantic.
"""

import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import tomli_w

from mlx_assay.checkpoint.locate import open_source
from mlx_assay.checkpoint.lora.merge import AdaptedSource
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.text import read_text
from mlx_assay.convert.api import Conversion, plan_job, prepared
from mlx_assay.convert.job import Job
from mlx_assay.convert.options import Options
from mlx_assay.convert.record import RECIPE, RECORD, Record, read_record, recipe_of
from mlx_assay.convert.sources import require_context
from mlx_assay.convert.write.folder import write_folder
from mlx_assay.disk import is_metadata, is_within, remove_tree, rename_durably, sync, user_path, write_whole
from mlx_assay.distributed.ranks import this_rank
from mlx_assay.errors import CheckFailed, ContextNeeded, InputError
from mlx_assay.log import logger, notice

if TYPE_CHECKING:
    from mlx_assay.verify import Report

_DEFAULT_GATES: dict[str, Any] = {"max_kl": None, "kv_bits": None, "text": None, "image": None, "long": False}


class NotVerified(InputError):
    """A folder is written, and its checks could not run."""


@dataclass(frozen=True)
class FolderSpec:
    """How one folder is made and checked."""

    options: Options
    verifies: bool = True
    """False skips both the check against PEFT and `verify`."""
    gates: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `verify` that differ from their defaults."""
    kv: Mapping[str, Any] | None = None
    """The arguments of the KV profiler. None makes no profile."""
    variant: str | None = None
    """The folder's name in a set. Such a folder is replaced when outdated, and a current report is reused."""


@dataclass(frozen=True)
class Destination:
    """The arguments of `publish`. For a set, `repo` is a pattern with `{model}` and `{variant}`."""

    repo: str
    public: bool = False
    pull_request: bool = False
    dry_run: bool = False


@dataclass(frozen=True)
class MadeFolder:
    conversion: Conversion
    tensor_bytes: int
    update_kept: float | None
    """The share of a merged adapter's update that survived rounding."""
    peft_error: float | None
    """The largest difference between a merge's float32 logits and PEFT's."""
    report: "Report | None"
    url: str | None


def make_folder(
    source: str | Path,
    output: str | Path,
    spec: FolderSpec,
    *,
    revision: str | None = None,
    stream: bool = False,
    destination: Destination | None = None,
    on_report: Callable[["Report"], None] = lambda _: None,
) -> MadeFolder | None:
    """Make the folder `output`. In a launch on several machines, every rank but the first returns None.

    Options that leave LongRoPE's set open raise ContextNeeded, before any weight is fetched.
    A merge that differs from PEFT raises CheckFailed, and nothing is written. A folder that fails `verify`
    raises nothing: it stays with its report, and is not published. `on_report` is called before profiling
    and publishing, so the caller has the report even if one of those fails.
    """
    if destination:
        if not spec.verifies:
            raise InputError("Only a verified folder is uploaded. Leave out --no-verify or --upload-repo.")
        _writable_repos(destination, [destination.repo])

    folder, peft_error = user_path(output), None
    with prepared(source, revision, spec.options, stream=stream) as (files, ranks):
        require_context(files, spec.options)
        job = plan_job(files, None, spec.options)
        if ranks.leads:
            if spec.verifies and isinstance(job.checkpoint.source, AdaptedSource):
                from mlx_assay.adapters.peft_check import check_merge

                peft_error = check_merge(job, files)
            job.announce_notes()
        if spec.variant is None:
            record = write_folder(job, folder, ranks, streamed=stream)
        else:
            record = _write_or_replace(job, folder)
            _record_variant(job, spec, folder)
    if not ranks.leads:
        return None

    report = _verified(folder, spec, stream) if spec.verifies else None
    url = None
    if report:
        on_report(report)
    if report and report.passed:
        if spec.kv is not None:
            _profile_kv(folder, spec.kv, spec.options.trust_remote_code)
        if destination:
            from mlx_assay.publish import publish

            url = publish(folder, **vars(destination)).url
    conversion = Conversion.of(job, folder, record)
    return MadeFolder(conversion, job.plan.nbytes, job.update_kept, peft_error, report, url)


def _writable_repos(destination: Destination, repos: Sequence[str]) -> list[str]:
    """The repos' full ids. Access is checked before the work starts, except in a dry run."""
    from mlx_assay.publish.repo import check_access

    return list(repos) if destination.dry_run else check_access(*repos, pull_request=destination.pull_request)


def _verified(folder: Path, spec: FolderSpec, stream: bool) -> "Report":
    from mlx_assay.runtimes.process import start_early

    start_early("mlx-lm", spec.options.trust_remote_code)
    from mlx_assay.verify import read_report, verify
    from mlx_assay.verify.api import checked_settings
    from mlx_assay.verify.report.schema import FORMAT

    if spec.variant is not None:
        settings = checked_settings(**_DEFAULT_GATES | dict(spec.gates))
        with suppress(InputError):
            report = read_report(folder)
            is_current = report and report.format == FORMAT and report.settings == settings
            if report and is_current and not report.changed_files(folder):
                notice(f"The report of {folder} is up to date")
                return report
    try:
        return verify(folder, stream=stream, trust_remote_code=spec.options.trust_remote_code, **spec.gates)
    except InputError as error:
        raise NotVerified(f"{folder} is written, and not verified. {error}") from error


def _profile_kv(folder: Path, budget: Mapping[str, Any], trust_remote_code: bool) -> None:
    from mlx_assay.quantize.kv.profile.api import profile
    from mlx_assay.quantize.kv.setting import PROFILE

    if not (folder / PROFILE).is_file():
        profile(folder, trust_remote_code=trust_remote_code, **budget)


# Keeping a variant's folder up to date


def _write_or_replace(job: Job, folder: Path) -> Record:
    """An outdated folder stays until its replacement is complete. One that the user edited is refused."""
    new, old = (folder.with_name(f".{folder.name}.{ending}") for ending in ("new", "old"))
    _finish_swap(folder, new, old)
    record = read_record(folder)
    if record is None:
        return write_folder(job, folder)
    if not record.matches(folder):
        raise InputError(f"{folder} was changed after it was converted. Remove it to convert it again.")
    if record.fingerprint == job.fingerprint():
        notice(f"{folder} is up to date")
        return record
    notice(f"{folder} came from another source or other options, so it is converted again")
    if (earlier := read_record(new)) and earlier.fingerprint != job.fingerprint():
        remove_tree(new)
    if is_within(Path.cwd(), folder):
        raise InputError(f"{folder} holds the working folder, and cannot be replaced. Run from outside it.")
    record = write_folder(job, new)
    folder.rename(old)
    _finish_swap(folder, new, old)
    return record


def _finish_swap(folder: Path, new: Path, old: Path) -> None:
    """Put `new` in place, and move the user's own files over from `old`. Safe to repeat after a kill."""
    from mlx_assay.quantize.kv.setting import PLOT, PROFILE
    from mlx_assay.verify.report.schema import PAGE, REPORT

    if not old.is_dir():
        return
    if not folder.exists():
        rename_durably(new, folder)
    if record := read_record(old):
        ours = {RECORD, RECIPE, REPORT, PAGE, PROFILE, PLOT, *(Path(name).parts[0] for name in record.files)}
        for entry in old.iterdir():
            if entry.name not in ours and not is_metadata(entry.name):
                entry.replace(folder / entry.name)
        sync(folder)
    remove_tree(old)


def _record_variant(job: Job, spec: FolderSpec, folder: Path) -> None:
    """Add the variant's name, gates and KV table to the folder's recipe. An outdated KV profile goes."""
    from mlx_assay.quantize.kv.setting import PLOT, PROFILE

    source = job.checkpoint.source
    recipe = recipe_of(source.id, source.revision, job.options)
    [table] = recipe["variants"].values()
    if spec.gates:
        table["gates"] = dict(spec.gates)
    if spec.kv is not None:
        table["kv"] = dict(spec.kv)
    if _recorded_kv(folder / RECIPE) != table.get("kv"):
        for stale in (PROFILE, PLOT):
            (folder / stale).unlink(missing_ok=True)
    write_whole(folder / RECIPE, tomli_w.dumps(recipe | {"variants": {spec.variant: table}}))


def _recorded_kv(recipe: Path) -> dict[str, Any] | None:
    with suppress(InputError, ValueError, LookupError, AttributeError):
        [table] = tomllib.loads(read_text(recipe))["variants"].values()
        return table.get("kv")
    return None


# A set of folders from one source


@dataclass
class Outcome:
    variant: str
    folder: Path
    status: Literal["passed", "published", "failed", "error"] = "error"
    """`failed` is a check's verdict. `error` is bad input, or a refusal by the Hub."""
    bytes: int | None = None
    kl: float | None = None
    url: str | None = None
    problem: str | None = None
    unchecked: bool = False
    """Whether the error is that the folder's checks could not run."""

    def take_figures(self, report: "Report") -> None:
        self.bytes, self.kl = report.bytes, report.loss.kl if report.loss else None


@dataclass(frozen=True)
class MadeSet:
    variants: list[Outcome]
    comparison: Path | None


def make_set(
    source: str,
    output: Path,
    variants: Mapping[str, FolderSpec],
    chosen: Sequence[str],
    *,
    revision: str | None = None,
    destination: Destination | None = None,
) -> MadeSet:
    """Make `output/MODEL-VARIANT` for each chosen variant. One that fails does not stop the others."""
    from mlx_assay.verify.report.schema import SourceName

    if this_rank().size > 1:
        raise InputError("A recipe runs on one machine. To share the work, launch `mlx-assay convert`.")
    # Every variant comes from this one commit, even if the branch moves meanwhile.
    files = open_source(source, revision)
    model = SourceName.of(files.id, None).id.rpartition("/")[2]
    destinations = _destinations(destination, model, chosen) if destination else {}
    for name in chosen:
        try:
            require_context(files, variants[name].options)
        except ContextNeeded:
            raise
        except InputError:
            logger.debug("This comes again when the variant is made:", exc_info=True)
    folders = {name: user_path(output) / f"{model}-{name}" for name in variants}

    outcomes = [Outcome(name, folders[name]) for name in chosen]
    for number, outcome in enumerate(outcomes, 1):
        name = outcome.variant
        notice(f"Variant {number} of {len(outcomes)}: {name}")
        try:
            made = make_folder(
                files.id,
                outcome.folder,
                replace(variants[name], variant=name),
                revision=files.revision,
                destination=destinations.get(name),
                on_report=outcome.take_figures,
            )
            if made and made.report and not made.report.passed:
                raise CheckFailed(made.report.verdict)
            outcome.url = made.url if made else None
            outcome.status = "published" if outcome.url else "passed"
        except (CheckFailed, InputError) as error:
            logger.debug("The traceback:", exc_info=True)
            outcome.status = "failed" if isinstance(error, CheckFailed) else "error"
            outcome.problem, outcome.unchecked = str(error), isinstance(error, NotVerified)
            notice(f"{name}: {error}")

    # The page covers the whole set, so it keeps the variants that earlier runs made.
    unverified = {outcome.variant for outcome in outcomes if outcome.bytes is None}
    present = {
        folders[name]: spec
        for name, spec in variants.items()
        if name not in unverified and _is_from(folders[name], files)
    }
    return MadeSet(outcomes, _compare(present, user_path(output) / f"{model}-compare.html"))


def _destinations(pattern: Destination, model: str, variants: Sequence[str]) -> dict[str, Destination]:
    from mlx_assay.publish.repo import repo_name

    for placeholder in re.findall(r"\{[^{}]*\}", pattern.repo):
        if placeholder.lower() not in ("{model}", "{variant}"):
            raise InputError(f"The repo pattern cannot hold {placeholder}. Use {{model}} and {{variant}}.")
    text = re.sub(r"\{\w+\}", lambda placeholder: placeholder[0].lower(), pattern.repo)
    repos = [repo_name(text.replace("{variant}", name).replace("{model}", model)) for name in variants]
    if len(set(repos)) < len(repos):
        raise InputError(f"Every variant would go to {repos[0]}. Put {{variant}} in the repo pattern.")
    repos = _writable_repos(pattern, repos)
    return {name: replace(pattern, repo=repo) for name, repo in zip(variants, repos, strict=True)}


def _is_from(folder: Path, source: Source) -> bool:
    with suppress(InputError):
        if record := read_record(folder):
            return (record.source, record.revision) == (source.id, source.revision)
    return False


def _compare(folders: Mapping[Path, FolderSpec], page: Path) -> Path | None:
    from mlx_assay.verify import compare

    if not folders:
        return None
    # The first variant's probes are used, because the reference has run on them already.
    first = next(iter(folders.values()))
    text, image, trusted = first.gates.get("text"), first.gates.get("image"), first.options.trust_remote_code
    try:
        compare(list(folders), text=text, image=image, output=page, trust_remote_code=trusted)
    except (CheckFailed, InputError) as error:
        notice(f"Note: the variants are not compared. {error}")
        return None
    return page
