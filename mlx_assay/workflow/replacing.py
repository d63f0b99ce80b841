"""Put a new folder in the place of one that we wrote, with no moment at which both are lost."""

from pathlib import Path
from typing import TYPE_CHECKING

from mlx_assay.convert.job import Job
from mlx_assay.convert.record import RECIPE, RECORD, Record, read_record
from mlx_assay.convert.write.folder import write_folder
from mlx_assay.disk import is_metadata, is_within, remove_tree, rename_durably, sync
from mlx_assay.errors import InputError
from mlx_assay.log import notice

if TYPE_CHECKING:
    pass

from mlx_assay.convert.write.staging import check_vacant


def beside(folder: Path, ending: str) -> Path:
    folder = folder.resolve()
    return folder.with_name(f".{folder.name}.{ending}")


def present_record(folder: Path) -> Record | None:
    """The record of what `folder` holds, or None if it is vacant. Any other folder is refused."""
    folder = folder.resolve()
    _finish_swap(folder, beside(folder, "new"), beside(folder, "old"))
    if (record := read_record(folder)) is None:
        check_vacant(folder)
    return record


def taken(folder: Path) -> InputError:
    return InputError(
        f"{folder} already holds another conversion. Add --replace, or choose another folder with -o."
    )


def write_in_place(job: Job, folder: Path, *, replaces: bool, streamed: bool) -> Record:
    """An outdated folder stays until its replacement is complete. One that the user edited is refused."""
    new, old, record = beside(folder, "new"), beside(folder, "old"), present_record(folder)
    if (earlier := read_record(new)) and earlier.fingerprint != job.fingerprint():
        remove_tree(new)
    if record is None and new.is_dir():
        record = write_folder(job, new, streamed=streamed)
        rename_durably(new, folder.resolve())
        return record
    if record and not record.matches(folder):
        raise InputError(f"{folder} was changed after it was converted. Remove it to convert it again.")
    if record is None or record.fingerprint == job.fingerprint():
        return write_folder(job, folder, streamed=streamed)
    if not replaces:
        raise taken(folder)
    if is_within(Path.cwd(), folder):
        raise InputError(f"{folder} holds the working folder, and cannot be replaced. Run from outside it.")
    if Path(source := job.checkpoint.source.id).is_absolute() and is_within(Path(source), folder):
        raise InputError(f"{folder} holds the source, and cannot be replaced. Choose another folder with -o.")
    notice(f"{folder} came from another source or other options, so it is converted again")
    record = write_folder(job, new, streamed=streamed)
    folder = folder.resolve()
    folder.rename(old)
    _finish_swap(folder, new, old)
    return record


def _finish_swap(folder: Path, new: Path, old: Path) -> None:
    """Put `new` in place, and move the user's own files over from `old`. Safe to repeat after a kill."""
    if not old.is_dir():
        return
    from mlx_assay.quantize.kv.setting import PLOT, PROFILE
    from mlx_assay.verify.report.schema import PAGE, REPORT

    if not folder.exists():
        rename_durably(new, folder)
    if record := read_record(old):
        ours = {RECORD, RECIPE, REPORT, PAGE, PROFILE, PLOT, *(Path(name).parts[0] for name in record.files)}
        for entry in old.iterdir():
            if entry.name not in ours and not is_metadata(entry.name):
                entry.replace(folder / entry.name)
        sync(folder)
    remove_tree(old)
