"""Run a GPU's self-checks, and remember each outcome for that device and those versions."""

import hashlib
import json
import os
import platform
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mlx_assay import __version__
from mlx_assay.disk import cache_folder, write_whole
from mlx_assay.errors import InputError
from mlx_assay.log import logger, notice

DEVICE_VARIABLE = "MLX_ASSAY_DEVICE"
_CRASHED = "the process ended in the middle of this check"
# GPUs flush denormal numbers to zero.
_NEGLIGIBLE = 1e-35
# MLX's smallest scale is 1e-7, so it resolves nothing below this.
_LEAST_ERROR = 1e-6


class DeviceFault(Exception):
    """A GPU's result differs from the CPU's."""


@dataclass(frozen=True)
class SelfCheck:
    """One kind of work on one GPU, on inputs so small that the CPU can do it too."""

    work: str
    """Such as `rounding bfloat16 to 4/64`. With `gpu`, it identifies the check."""
    gpu: str
    versions: Callable[[], list[str]] = field(compare=False)
    """The device's model, and whatever else could change the outcome."""
    run: Callable[[], None] = field(compare=False)
    """It raises if the GPU does, and raises DeviceFault if the results differ."""
    instead: str = field(default="runs on the CPU", compare=False)


_problems: dict[SelfCheck, str] = {}
_told: set[SelfCheck] = set()
# Weights are rounded in several threads, and one check may need another.
_checking = threading.RLock()


def gpu_allowed() -> bool:
    choice = os.environ.get(DEVICE_VARIABLE, "").strip().lower()
    if choice not in ("", "auto", "cpu"):
        raise InputError(f"{DEVICE_VARIABLE} cannot be {choice!r}. Set it to cpu or auto.")
    return choice != "cpu"


def passes(check: SelfCheck) -> bool:
    """Whether the GPU may do this work. The first refusal in a process comes with a notice."""
    with _checking:
        if (problem := problem_with(check)) and check not in _told:
            _told.add(check)
            notice(
                f"Note: {check.work} {check.instead}, because it failed a check on {check.gpu}: {problem}. "
                "Please report this with the output of `mlx-assay doctor`."
            )
    return not problem


def problem_with(check: SelfCheck) -> str:
    """Why the GPU may not do this work, or nothing."""
    with _checking:
        if check not in _problems:
            try:
                _problems[check] = _recalled_or_run(check)
            except Exception as error:
                logger.debug("The check of %s raised:", check.work, exc_info=True)
                _problems[check] = describe(error)
        return _problems[check]


def distrust(check: SelfCheck, error: Exception) -> None:
    """The real work went wrong on a GPU that had passed. Only a wrong result counts in later runs too."""
    with _checking:
        _problems[check] = describe(error)
        if isinstance(error, DeviceFault):
            _store(_record_path(check), _problems[check])
        passes(check)


def forget_outcomes() -> None:
    with _checking:
        _problems.clear()
        _told.clear()
        shutil.rmtree(cache_folder("devices"), ignore_errors=True)


def describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return first_line if isinstance(error, DeviceFault) else f"{type(error).__name__}: {first_line}"


def require_close(what: str, found: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    """`tolerance` is a share of the largest value that the CPU gave. NaN and infinity must match."""
    if found.shape != expected.shape:
        raise DeviceFault(f"{what} has the shape {found.shape}, and {expected.shape} on the CPU")
    if expected.dtype.kind != "f":
        if not np.array_equal(found, expected):
            raise DeviceFault(f"{what} differs from the CPU's")
        return
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
            raise DeviceFault(f"{what} lacks a NaN or an infinity that the CPU gives")
        found, expected = found[finite], expected[finite]
    with np.errstate(all="ignore"):
        error, largest = (float(np.abs(values).max(initial=0)) for values in (found - expected, expected))
    if not error <= tolerance * largest + _NEGLIGIBLE:
        raise DeviceFault(f"{what} is off by {error:.2g}, where the CPU's values reach {largest:.2g}")


def require_as_exact(what: str, errors: np.ndarray, expected: np.ndarray) -> None:
    """Two right roundings may differ, so a GPU's errors need only be about as small as the CPU's."""
    for order, allowed in ((2, 1.25), (np.inf, 2)):
        found, usual = (np.linalg.norm(each.astype(np.float64).ravel(), order) for each in (errors, expected))
        if not found <= allowed * usual + _LEAST_ERROR:
            raise DeviceFault(f"{what} leaves an error of {found:.2g}, where the CPU leaves {usual:.2g}")


def _recalled_or_run(check: SelfCheck) -> str:
    path = _record_path(check)
    with _alone(path):
        if (problem := _stored(path)) is not None:
            return problem
        # Metal aborts the process on some errors. The next run then finds this, and keeps to the CPU.
        _store(path, _CRASHED)
        try:
            check.run()
            problem = ""
        except DeviceFault as fault:
            problem = describe(fault)
        finally:
            # An error may be a busy GPU's, so it is not remembered.
            with suppress(OSError):
                path.unlink()
        _store(path, problem)
        return problem


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    """Another process must not take a running check for a crashed one. A read-only cache needs no lock."""
    # It is slow to import, and a conversion with no GPU never comes here.
    from filelock import FileLock

    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        yield


def _record_path(check: SelfCheck) -> Path:
    facts = [__version__, platform.platform(), check.work, check.gpu, *check.versions()]
    return cache_folder("devices") / _digest(facts)


def _stored(path: Path) -> str | None:
    """None if the record is absent, damaged or another check's."""
    with suppress(OSError, ValueError):
        digest, problem = path.read_text(encoding="utf-8").split("\n")
        if digest == _digest([path.name, problem]):
            return problem
    return None


def _store(path: Path, problem: str) -> None:
    with suppress(OSError):
        write_whole(path, f"{_digest([path.name, problem])}\n{problem}")


def _digest(facts: list[str]) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
