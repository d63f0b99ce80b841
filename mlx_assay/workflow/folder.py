"""Take one folder from its source to the Hub."""

import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from mlx_assay.checkpoint.lora.merge import AdaptedSource
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.text import read_text
from mlx_assay.convert.api import Conversion, plan_job, prepared
from mlx_assay.convert.job import Job
from mlx_assay.convert.record import RECIPE, Record, recipe_of
from mlx_assay.convert.sources import require_context
from mlx_assay.convert.write.folder import write_folder
from mlx_assay.disk import user_path, write_whole
from mlx_assay.errors import InputError
from mlx_assay.log import logger, notice

if TYPE_CHECKING:
    from mlx_assay.verify import Report

from mlx_assay.tasks.task import stock_runtime, task_named
from mlx_assay.workflow.goal import options_for_goal
from mlx_assay.workflow.replacing import present_record, taken, write_in_place
from mlx_assay.workflow.spec import Destination, FolderSpec


class NotVerified(InputError):
    """A folder is written, and its checks could not run."""


@dataclass(frozen=True)
class MadeFolder:
    conversion: Conversion
    tensor_bytes: int
    update_kept: float | None
    """The share of a merged adapter's update that survived rounding."""
    peft_error: float | None
    """The largest difference between a merge's float32 logits and PEFT's."""
    report: "Report | None" = None
    url: str | None = None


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
        writable_repos(destination, [destination.repo])

    if (
        made := written_folder(source, user_path(output), spec, revision, stream)
    ) is None or not spec.verifies:
        return made
    folder = made.conversion.folder
    report = checked(folder, spec, on_report, lambda: _verify(folder, spec, stream))
    url = None
    if report.passed and destination:
        from mlx_assay.publish import publish

        url = publish(folder, **vars(destination)).url
    return replace(made, report=report, url=url)


def written_folder(
    source: str | Path, folder: Path, spec: FolderSpec, revision: str | None, stream: bool
) -> MadeFolder | None:
    """The steps before `verify`."""
    peft_error = None
    with prepared(source, revision, spec.options, stream=stream) as (files, ranks):
        require_context(files, spec.options)
        if ranks.size > 1 and spec.replaces:
            raise InputError("--replace works on one machine. Remove the folder, and launch again.")
        present = present_record(folder) if ranks.size == 1 else None
        if spec.is_goal:
            _allow_search(folder, spec, files, present, stream)
        job = plan_job(files, None, options_for_goal(files, spec, folder) if spec.is_goal else spec.options)
        if ranks.leads:
            if spec.verifies:
                _require_reference(job)
            if spec.verifies and isinstance(job.checkpoint.source, AdaptedSource):
                from mlx_assay.adapters.peft_check import check_merge

                peft_error = check_merge(job, files)
            job.announce_notes()
        if ranks.size > 1:
            record = write_folder(job, folder, ranks, streamed=stream)
        else:
            record = write_in_place(job, folder, replaces=spec.replaces, streamed=stream)
        if ranks.leads and (spec.variant or spec.gates):
            _record_variant(job, spec, folder)
    if not ranks.leads:
        return None
    return MadeFolder(Conversion.of(job, folder, record), job.plan.nbytes, job.update_kept, peft_error)


def checked(
    folder: Path, spec: FolderSpec, on_report: Callable[["Report"], None], verify: Callable[[], "Report"]
) -> "Report":
    """The report that `verify` gives. A folder that passes gets its KV profile."""
    try:
        report = verify()
    except InputError as error:
        raise NotVerified(f"{folder} is written, and not verified. {error}") from error
    on_report(report)
    if report.passed and spec.kv is not None:
        _profile_kv(folder, spec.kv, spec.options.trust_remote_code)
    return report


def _allow_search(
    folder: Path, spec: FolderSpec, files: Source, present: Record | None, stream: bool
) -> None:
    """A search takes minutes, so what would stop it at its end is refused first."""
    if stream:
        raise InputError("A goal converts the source several times. Leave out --stream, or give a width.")
    if present and not spec.replaces:
        gates = _recorded_variant(folder / RECIPE).get("gates")
        if present.source != files.id or gates != dict(spec.gates):
            raise taken(folder)


def _require_reference(job: Job) -> None:
    from mlx_assay.runtimes.process import start_early

    task_named(job.family.task).require_extra()
    if runtime := stock_runtime(job.family):
        start_early(runtime, job.options.trust_remote_code)
    from mlx_assay.reference.definition import require_reference

    require_reference(job.checkpoint, trust_remote_code=job.options.trust_remote_code)


def writable_repos(destination: Destination, repos: Sequence[str]) -> list[str]:
    """The repos' full ids. Access is checked before the work starts, except in a dry run."""
    from mlx_assay.publish.repo import check_access

    return list(repos) if destination.dry_run else check_access(*repos, pull_request=destination.pull_request)


def _verify(folder: Path, spec: FolderSpec, stream: bool) -> "Report":
    from mlx_assay.verify import verify

    return verify(folder, stream=stream, trust_remote_code=spec.options.trust_remote_code, **spec.gates)


def verification(
    folder: Path, spec: FolderSpec, stream: bool, queue: Callable[..., Callable[[], "Report"]]
) -> Callable[[], "Report"]:
    """For a folder of a set: what gives its report. One that is current is reused."""
    from mlx_assay.verify import read_report
    from mlx_assay.verify.api import checked_settings
    from mlx_assay.verify.report.schema import FORMAT

    with suppress(InputError):
        report = read_report(folder)
        is_current = report and report.format == FORMAT and report.settings == checked_settings(**spec.gates)
        if report and is_current and not report.changed_files(folder):
            notice(f"The report of {folder} is up to date")
            return lambda: report
    try:
        if not stream:
            return queue(folder, **spec.gates)
    except Exception:
        logger.debug("This comes again, with its explanation, when the folder is verified:", exc_info=True)
    return partial(_verify, folder, spec, stream)


def _profile_kv(folder: Path, budget: Mapping[str, Any], trust_remote_code: bool) -> None:
    from mlx_assay.quantize.kv.profile.api import profile
    from mlx_assay.quantize.kv.setting import PROFILE

    if not (folder / PROFILE).is_file():
        profile(folder, trust_remote_code=trust_remote_code, **budget)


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
    if spec.variant and _recorded_variant(folder / RECIPE).get("kv") != table.get("kv"):
        for stale in (PROFILE, PLOT):
            (folder / stale).unlink(missing_ok=True)
    write_whole(folder / RECIPE, tomli_w.dumps(recipe | {"variants": {spec.name: table}}))


def _recorded_variant(recipe: Path) -> dict[str, Any]:
    with suppress(InputError, ValueError, LookupError, AttributeError, TypeError):
        [table] = tomllib.loads(read_text(recipe))["variants"].values()
        return dict(table)
    return {}
