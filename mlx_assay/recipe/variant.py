"""Bring one variant's folder up to date: its weights, its recipe, its report and its KV setting."""

import shutil
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from mlx_assay.checkpoint.text import read_text
from mlx_assay.convert.api import plan_job
from mlx_assay.convert.job import Job
from mlx_assay.convert.record import RECIPE, RECORD, read_record, recipe_of
from mlx_assay.convert.write.folder import write_folder
from mlx_assay.disk import rename_durably, sync, write_whole
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.quantize.kv import setting as kv
from mlx_assay.quantize.kv.profile.api import profile
from mlx_assay.recipe.schema import Variant
from mlx_assay.verify import Report, verify
from mlx_assay.verify.api import checked_settings
from mlx_assay.verify.report.schema import PAGE, REPORT, read_report

_DERIVED = (RECORD, RECIPE, REPORT, PAGE, kv.PROFILE, kv.PLOT)


def make_variant(source: str, revision: str | None, name: str, variant: Variant, folder: Path) -> Report:
    job = plan_job(source, revision, variant.options)
    job.announce_notes()
    _write_or_replace(job, folder)
    _write_recipe(job, name, variant, folder)
    report = _report(variant, folder)
    if report.passed and variant.kv and not (folder / kv.PROFILE).is_file():
        profile(folder, trust_remote_code=variant.trust_remote_code, **variant.kv.given())
    return report


def _write_or_replace(job: Job, folder: Path) -> None:
    """A folder from an earlier form of the recipe stays until the new one is whole."""
    new, old = (folder.with_name(f".{folder.name}.{ending}") for ending in ("new", "old"))
    _finish_swap(folder, new, old)
    record = read_record(folder)
    if record is None:
        write_folder(job, folder)
    elif not record.matches(folder):
        raise InputError(f"{folder} was changed after it was converted. Remove it to convert it again.")
    elif record.fingerprint == job.fingerprint():
        notice(f"{folder} is up to date")
    else:
        notice(f"{folder} came from another source or other options, and is made anew")
        if (earlier := read_record(new)) and earlier.fingerprint != job.fingerprint():
            shutil.rmtree(new)
        if Path.cwd().is_relative_to(folder.resolve()):
            raise InputError(
                f"{folder} holds the working folder, and cannot be replaced. Run from outside it."
            )
        write_folder(job, new)
        folder.rename(old)
        _finish_swap(folder, new, old)


def _finish_swap(folder: Path, new: Path, old: Path) -> None:
    """Every step can be taken again after a kill. The user's own files, such as a card, move over."""
    if not old.is_dir():
        return
    if not folder.exists():
        rename_durably(new, folder)
    if record := read_record(old):
        ours = {*_DERIVED, *(Path(name).parts[0] for name in record.files)}
        for entry in old.iterdir():
            if entry.name not in ours:
                entry.replace(folder / entry.name)
        sync(folder)
    shutil.rmtree(old)


def _write_recipe(job: Job, name: str, variant: Variant, folder: Path) -> None:
    """`convert` wrote the options. This adds the variant's name, gates and KV table, and no repo."""
    source = job.checkpoint.source
    recipe = recipe_of(source.id, source.revision, job.options)
    [table] = recipe["variants"].values()
    if gates := variant.gates.given():
        table["gates"] = gates
    if variant.kv:
        table["kv"] = variant.kv.given()
    if _kv_table(folder / RECIPE) != table.get("kv"):
        for stale in (kv.PROFILE, kv.PLOT):
            (folder / stale).unlink(missing_ok=True)
    write_whole(folder / RECIPE, tomli_w.dumps(recipe | {"variants": {name: table}}))


def _kv_table(recipe: Path) -> dict[str, Any] | None:
    with suppress(InputError, ValueError, LookupError, AttributeError):
        [table] = tomllib.loads(read_text(recipe))["variants"].values()
        return table.get("kv")
    return None


def _report(variant: Variant, folder: Path) -> Report:
    gates = variant.gates.model_dump()
    settings = checked_settings(**gates)
    with suppress(InputError):
        report = read_report(folder)
        if report and report.settings == settings and not report.changed_files(folder):
            notice(f"The report of {folder} is up to date")
            return report
    return verify(folder, trust_remote_code=variant.trust_remote_code, **gates)
