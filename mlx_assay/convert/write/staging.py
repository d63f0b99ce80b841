"""A folder is whole or absent: it is built beside its place, and renamed at the end."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mlx_assay.disk import is_metadata, is_out_of_room, locked, remove_tree, rename_durably
from mlx_assay.errors import DownloadFailed, InputError
from mlx_assay.log import notice
from mlx_assay.units import format_bytes


@dataclass(frozen=True)
class Staging:
    folder: Path
    """Becomes the output."""
    work: Path
    """Survives a kill, and is deleted once the output exists."""

    def require_space(self, total: int) -> int:
        """The part of `total` bytes that no earlier run wrote. Refuse unless the disk can hold it."""
        written = sum(file.stat().st_blocks * 512 for file in self.folder.rglob("*"))
        free = shutil.disk_usage(self.folder).free
        if total - written > free:
            raise InputError(
                f"The output needs {format_bytes(total - written)}, and {format_bytes(free)} are free. "
                "Make room, or write to another disk with -o."
            )
        return total - written


def check_vacant(output: Path) -> None:
    if output.exists() and not (output.is_dir() and all(is_metadata(e.name) for e in output.iterdir())):
        raise InputError(f"{output} already holds other files. Choose another folder with -o, or remove it.")
    # The shell would be left in a folder that no longer exists.
    if output.exists() and output.samefile(Path()):
        raise InputError(
            f"{output} is the working folder, which cannot be replaced. Name one inside it, as in -o model."
        )
    if output.is_mount():
        raise InputError(f"{output} is a mount point, which cannot be replaced. Choose a folder inside it.")


@contextmanager
def staged(output: Path, fingerprint: str) -> Iterator[Staging]:
    """Build `output`. What a killed run left is kept only if it had the same fingerprint."""
    output = output.resolve()
    check_vacant(output)
    root, stage = _root(output), _stage(output, fingerprint)
    with _claimed(root, output):
        resumed = stage.work.is_dir()
        if resumed:
            notice(f"Resuming the unfinished {output.name}")
        else:
            for leftover in root.iterdir():
                remove_tree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
        stage.folder.mkdir(exist_ok=True)
        stage.work.mkdir(exist_ok=True)
        try:
            yield stage
            check_vacant(output)
            rename_durably(stage.folder, output)
        except DownloadFailed as error:
            raise InputError(f"{error}\nThe same command resumes. To give up, delete {root}.") from error
        except InputError:
            if not resumed:
                remove_tree(root)
            raise
        except OSError as error:
            if not is_out_of_room(error):
                raise
            raise InputError(
                f"The disk filled up ({error.strerror}). "
                f"Make room and run the same command to resume, or delete {root}."
            ) from error
        remove_tree(root)


def joined_stage(output: Path, fingerprint: str) -> Staging:
    """The stage that rank 0 holds, as another rank sees it."""
    stage = _stage(output.resolve(), fingerprint)
    if not stage.work.is_dir():
        raise InputError(
            f"Rank 0's {output} is not this machine's. Give -o a folder on a disk that all of them share."
        )
    return stage


def clear_leftovers(output: Path) -> None:
    """Remove what a run left when it was killed just after its output appeared."""
    with suppress(OSError), locked(_root(output), wait=False):
        remove_tree(_root(output))


def _root(output: Path) -> Path:
    return output.with_name(f".{output.name}.partial")


def _stage(output: Path, fingerprint: str) -> Staging:
    return Staging(_root(output) / "folder", _root(output) / fingerprint)


@contextmanager
def _claimed(root: Path, output: Path) -> Iterator[None]:
    root.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(root, wait=False))
        except BlockingIOError as error:
            raise InputError(
                f"Another run is writing {output}. Wait for it, or choose another folder with -o."
            ) from error
        root.mkdir(exist_ok=True)
        yield
