"""Outcomes are remembered by device and versions, and a damaged record never changes one."""

import numpy as np
import pytest

from mlx_assay.convert import convert
from mlx_assay.devices import trust
from mlx_assay.devices.trust import DeviceFault, SelfCheck, passes, problem_with, require_close
from mlx_assay.disk import cache_folder
from mlx_assay.errors import InputError


class Counted:
    def __init__(self, error=None):
        self.runs, self.error, self.version = 0, error, "1.0"
        self.check = SelfCheck("adding", "a GPU", lambda: [self.version], self.run)

    def run(self):
        self.runs += 1
        if self.error:
            raise self.error


def records():
    return [path for path in cache_folder("devices").iterdir() if not path.suffix]


@pytest.mark.parametrize("error", [None, DeviceFault("off by 1")])
def test_an_outcome_holds_until_a_version_changes(error, restart):
    counted = Counted(error)
    for version, runs in (("1.0", 1), ("1.0", 1), ("1.1", 2)):
        restart()
        counted.version = version
        assert (passes(counted.check), passes(counted.check), counted.runs) == (not error, not error, runs)


@pytest.mark.parametrize("error", [None, DeviceFault("off by 1")])
def test_a_damaged_record_is_checked_again(error, restart):
    counted = Counted(error)
    passes(counted.check)
    [path] = records()
    digest = path.read_bytes().partition(b"\n")[0]
    for runs, damaged in enumerate([b"", b"\n", b"\xff" * 40, digest + (b"\n" if error else b"\nx")], 2):
        restart()
        path.write_bytes(damaged)
        assert (passes(counted.check), counted.runs) == (not error, runs)


def test_a_cache_that_cannot_be_written_changes_nothing(tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert passes(Counted().check)


def test_an_error_is_not_remembered(restart, capsys):
    counted = Counted(RuntimeError("out of memory"))
    assert not passes(counted.check) and "RuntimeError: out of memory" in capsys.readouterr().err
    restart()
    counted.error = None
    assert passes(counted.check)


def test_a_check_that_ended_the_process_has_failed(restart):
    left = {}
    check = SelfCheck("adding", "a GPU", list, lambda: left.update({p: p.read_bytes() for p in records()}))
    assert passes(check)
    restart()
    for path, content in left.items():
        path.write_bytes(content)
    assert "process ended" in problem_with(check)


def test_an_interrupt_is_no_crash():
    counted = Counted(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        passes(counted.check)
    counted.error = None
    assert passes(counted.check)


@pytest.mark.parametrize("found", [[1, np.nan, -np.inf], [1, 2, 0], [1.1, 2, -np.inf], [1, 2]])
def test_nan_infinity_and_shape_count_as_differences(found):
    expected = np.array([1, 2, -np.inf])
    require_close("it", expected + 1e-4, expected, 1e-3)
    with pytest.raises(DeviceFault):
        require_close("it", np.array(found, float), expected, 1e-3)


def test_a_machine_with_no_gpu_checks_nothing(source, tmp_path):
    convert(source, tmp_path / "out", bits=4)
    assert not trust._problems and not cache_folder("devices").exists()


def test_an_unknown_device_is_refused(monkeypatch):
    monkeypatch.setenv(trust.DEVICE_VARIABLE, "tpu")
    with pytest.raises(InputError, match="Set it to cpu or auto"):
        trust.gpu_allowed()
