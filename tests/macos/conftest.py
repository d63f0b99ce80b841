"""A Mac's conditions, imposed on whatever machine runs the tests."""

import errno
import fcntl
import os
import resource
import shutil
import stat
from pathlib import Path

import pytest

from mlx_assay.convert import convert
from tests import tiny


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("original"))


@pytest.fixture(scope="session")
def converted(original, tmp_path_factory):
    return convert(original, tmp_path_factory.mktemp("converted"), bits=8).folder


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source")


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def few_open_files():
    """The soft limit in a Mac's terminal."""
    # Importing it sets both limits, so that must not happen in the middle of the test.
    import mlx_lm.utils  # noqa: F401

    before, set_limit = resource.getrlimit(resource.RLIMIT_NOFILE), resource.setrlimit
    set_limit(resource.RLIMIT_NOFILE, (256, before[1]))
    yield
    set_limit(resource.RLIMIT_NOFILE, before)


def refusal(code):
    return OSError(code, os.strerror(code))


@pytest.fixture
def share(monkeypatch):
    """SMB locks and syncs no folder, and renames none onto another."""
    flock, replace = fcntl.flock, Path.replace

    def lock_files_only(descriptor, mode):
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise refusal(errno.EISDIR)
        flock(descriptor, mode)

    def sync_nothing(descriptor):
        raise refusal(errno.EBADF if stat.S_ISDIR(os.fstat(descriptor).st_mode) else errno.ENOTSUP)

    def replace_no_folder(path, target):
        if Path(target).is_dir():
            raise refusal(errno.EEXIST)
        return replace(path, target)

    monkeypatch.setattr(fcntl, "flock", lock_files_only)
    monkeypatch.setattr(os, "fsync", sync_nothing)
    monkeypatch.setattr(Path, "replace", replace_no_folder)
