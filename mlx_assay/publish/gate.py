"""Only a folder whose passing report matches its bytes is published."""

from fnmatch import fnmatch
from pathlib import Path

from mlx_assay.checkpoint.source import FolderSource
from mlx_assay.convert.record import read_record
from mlx_assay.errors import CheckFailed, InputError
from mlx_assay.progress import notice
from mlx_assay.verify import verify
from mlx_assay.verify.report import Report, Settings, file_hashes, read_report


def passing_report(folder: Path, source: str | Path | None) -> Report:
    """The folder's report, made anew if it is absent or stale."""
    report = read_report(folder)
    if report is None or (changed := report.changed_files(folder)):
        notice(f"{changed[0]} changed after {folder} was verified" if report else f"{folder} has no report")
        _refuse_changed_weights(folder, report)
        report = _verified_anew(folder, source, report.settings if report else Settings())
    if not report.passed:
        raise CheckFailed(
            f"{folder} did not pass, so nothing was uploaded. {report.verdict}\n"
            "Its parity.html has the details. --override-gate publishes it with a warning on the card."
        )
    return report


def current_report(folder: Path, hashes: dict[str, str]) -> Report | None:
    """The report, passing or not, if it was made for these very files."""
    report = read_report(folder)
    return report if report and report.files == hashes else None


def _refuse_changed_weights(folder: Path, report: Report | None) -> None:
    """People edit configs and templates, but a changed weight file means damage, which a probe can miss."""
    if (earlier := report or read_record(folder)) is None:
        return
    for name, digest in file_hashes(FolderSource(folder)).items():
        if fnmatch(name, "model*.safetensors") and earlier.files.get(name, digest) != digest:
            raise CheckFailed(
                f"{name} changed after it was {'verified' if report else 'written'}, so nothing was "
                "uploaded. Convert again or, if you changed it yourself, run `mlx-assay verify` first."
            )


def _verified_anew(folder: Path, source: str | Path | None, earlier: Settings) -> Report:
    """With the limits of the earlier report, so that a stale failure cannot pass under laxer ones."""
    if given := earlier.text or earlier.image:
        raise InputError(f"{folder} was verified on {given.name}. Run `mlx-assay verify` with it again.")
    try:
        return verify(folder, source=source, **earlier.model_dump())
    except InputError as error:
        raise InputError(f"{error}\nTo give other flags, run `mlx-assay verify` before publishing.") from None
