"""Only a folder whose passing report matches its bytes is published."""

import tempfile
from pathlib import Path

from mlx_assay.checkpoint.locate import open_source
from mlx_assay.checkpoint.source import FolderSource
from mlx_assay.convert.record import read_record
from mlx_assay.disk import user_path
from mlx_assay.errors import CheckFailed, InputError
from mlx_assay.log import notice
from mlx_assay.publish.names import WEIGHTS
from mlx_assay.verify.identity import source_stamp
from mlx_assay.verify.report.consistency import contradiction
from mlx_assay.verify.report.schema import (
    FORMAT,
    Report,
    SourceName,
    VerifySettings,
    file_hashes,
    read_report,
)


def passing_report(folder: Path, source: str | Path | None) -> Report:
    """The folder's report, made anew if it is absent, stale, of an earlier format or about another source."""
    report = read_report(folder)
    if report is None or (changed := report.changed_files(folder)):
        notice(f"{changed[0]} changed after {folder} was verified" if report else f"{folder} has no report")
        _refuse_changed_weights(folder, report)
        report = _verified_anew(folder, source, report.settings if report else VerifySettings())
    elif report.format < FORMAT and (source is None or _is_against(report, source)):
        notice(f"The report of {folder} is from before stock runtimes were run")
        report = _verified_anew(folder, source, report.settings)
    elif doubt := _doubt_of_source(report, folder, source):
        notice(f"The report of {folder} {doubt}")
        # A slip in --source must not cost the folder its report.
        with tempfile.TemporaryDirectory(prefix="mlx-assay-") as scratch:
            report = _verified_anew(folder, source, report.settings, scratch)
        if not report.passed:
            raise CheckFailed(
                f"{folder} did not pass against {source or report.source.id}, so nothing was uploaded and "
                f"its report is unchanged. {report.verdict}"
            )
        if not report.source_is_copy:
            from mlx_assay.verify.api import write_report

            write_report(report, folder)
    if not report.passed and not report.source_is_copy:
        raise CheckFailed(
            f"{folder} did not pass, so nothing was uploaded. {report.verdict}\n"
            "Its parity.html has the details. --override-gate publishes it with a warning on the card."
        )
    if flaw := _flaw(report):
        raise CheckFailed(f"Nothing was uploaded, since the report of {folder} {flaw}")
    return report


def current_report(folder: Path, hashes: dict[str, str], source: str | Path | None) -> Report | None:
    """The report, if it was made for these very files and source, and it failed or is a true pass."""
    report = read_report(folder)
    if report is None or report.files != hashes or _doubt_of_source(report, folder, source):
        return None
    is_unsound = report.passed and (report.format < FORMAT or _flaw(report))
    return None if is_unsound or report.source_is_copy else report


def _flaw(report: Report) -> str | None:
    """The reason why a passing report proves nothing, with advice. None if it is sound."""
    if report.source_is_copy:
        return "compares it with itself or a copy. Give the model that it was made from with --source."
    if found := contradiction(report):
        return f"contradicts itself: it says that it passed, but {found}. Run `mlx-assay verify` again."
    return None


def _doubt_of_source(report: Report, folder: Path, source: str | Path | None) -> str | None:
    if source is not None and not _is_against(report, source):
        return f"is not known to be against {source}"
    return None


def _is_against(report: Report, source: str | Path) -> bool:
    """A Hub id names the repo at any commit, as it does for `verify`."""
    origin = report.source
    if origin.revision and not user_path(source).is_dir() and str(source).lower() == origin.id.lower():
        return True
    given = open_source(source)
    named = SourceName.of(given.id, given.revision)
    if named.revision:
        return (named.id.lower(), named.revision) == (origin.id.lower(), origin.revision)
    return report.source_stamp == source_stamp(given.id)


def _refuse_changed_weights(folder: Path, report: Report | None) -> None:
    """People edit configs and templates, but a changed weight file means damage, which a probe can miss."""
    if (earlier := report or read_record(folder)) is None:
        return
    for name, digest in file_hashes(FolderSource(folder)).items():
        if WEIGHTS.fullmatch(name) and earlier.files.get(name, digest) != digest:
            raise CheckFailed(
                f"{name} changed after it was {'verified' if report else 'written'}, so nothing was "
                "uploaded. Convert again or, if you changed it yourself, run `mlx-assay verify` first."
            )


def _verified_anew(
    folder: Path, source: str | Path | None, earlier: VerifySettings, output: str | None = None
) -> Report:
    """Verify again with the earlier report's limits, so that a failure cannot pass under looser ones."""
    from mlx_assay.verify.api import verify

    if given := earlier.text or earlier.image or earlier.audio:
        raise InputError(f"{folder} was verified on {given.name}. Run `mlx-assay verify` with it again.")
    try:
        max_kl = earlier.max_kl if earlier.has_own_limit else None
        return verify(
            folder,
            source=source,
            output=output,
            max_kl=max_kl,
            kv_bits=earlier.kv_bits,
            long=earlier.long,
            behaviour=earlier.behaviour,
        )
    except InputError as error:
        raise InputError(
            f"{error}\nTo give other flags, run `mlx-assay verify` before publishing. "
            "--override-gate publishes it with a card that says it is not verified."
        ) from error
