"""Power cuts, full disks, damaged caches, odd paths and Ctrl-C."""

import contextlib
import json
import os
import resource
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from mlx_assay import disk
from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.reference.cache import reference_cache
from mlx_assay.verify import verify
from tests import tiny


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def folder(source, tmp_path_factory):
    return convert(source, tmp_path_factory.mktemp("folder"), bits=8).folder


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(
        "The ferry leaves at seven, unless fog closes the harbour. " * 20
    )
    return path


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def disk_events(monkeypatch):
    """The inode of each fsync, and "rename" for each rename, in order."""
    events, fsync, replace = [], os.fsync, Path.replace
    monkeypatch.setattr(os, "fsync", lambda file: (events.append(os.fstat(file).st_ino), fsync(file))[1])
    monkeypatch.setattr(Path, "replace", lambda *paths: (events.append("rename"), replace(*paths))[1])
    return events


def test_a_folder_reaches_the_disk_before_its_name_does(source, tmp_path, disk_events, monkeypatch):
    monkeypatch.setattr(disk, "_SYNC_BYTES", 10_000)
    out = convert(source, tmp_path / "out", bits=4).folder
    rename = disk_events.index("rename")
    assert {entry.stat().st_ino for entry in (out, *out.iterdir())} <= set(disk_events[:rename])
    assert disk_events[rename + 1 :] == [tmp_path.stat().st_ino]
    # The weights were also synced while they were written.
    assert disk_events.count((out / "model.safetensors").stat().st_ino) > 1


def test_a_single_file_does_too(tmp_path, disk_events):
    disk.write_whole(tmp_path / "report", "done")
    assert disk_events == [(tmp_path / "report").stat().st_ino, "rename", tmp_path.stat().st_ino]


@pytest.mark.parametrize(
    "array", [np.arange(12.0).reshape(3, 4).T, np.array(3, np.int64), np.zeros((0, 2)), np.array([True])]
)
def test_numpy_reads_our_arrays(tmp_path, array):
    disk.write_array(tmp_path / "a.npy", array)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), array, strict=True)


def zero_a_page(file):
    with file.open("r+b") as opened:
        opened.seek(2048)
        opened.write(bytes(4096))


DAMAGES = {
    "emptied": lambda file: os.truncate(file, 0),
    "cut short": lambda file: os.truncate(file, 3000),
    "deleted": Path.unlink,
    "zeroed": zero_a_page,
    "checksums damaged": lambda file: file.with_name("checksums.json").write_bytes(b"\xff"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_cache_changes_no_result_and_is_mended(folder, cache, damage):
    first = verify(folder)
    sound = {file: file.read_bytes() for file in cache.rglob("*.npy")}
    for file in cache.rglob("logits.npy"):
        DAMAGES[damage](file)
    assert verify(folder) == first
    assert first.passed
    assert {file: file.read_bytes() for file in cache.rglob("*.npy")} == sound


def test_trimming_spares_the_entries_that_another_run_uses(cache, monkeypatch):
    monkeypatch.setenv("MLX_ASSAY_CACHE_GB", "0")
    with reference_cache() as running:
        draft = running.draft()
        draft["logits"] = np.arange(5)
        running.store("key", draft)
        with reference_cache():
            pass
        assert running.get("key")["logits"].tolist() == [0, 1, 2, 3, 4]
    assert not list(cache.rglob("*.npy"))


def test_damaged_measurements_change_no_budget(source, text, cache, tmp_path):
    first = convert(source, tmp_path / "first", bpw=5, calibration=text)
    [kept] = cache.glob("*/sensitivity/*")
    kept.write_text(kept.read_text().replace('"32":', '"32":9', 3))
    assert convert(source, tmp_path / "second", bpw=5, calibration=text).files == first.files


@pytest.mark.parametrize("flags", [("--bits", 4), ("--bits", 4, "--method", "calibrated"), ("--bpw", 5)])
def test_a_full_disk_is_named_in_converting(source, text, cache, tmp_path, flags):
    flags += () if flags == ("--bits", 4) else ("--calibration", text)
    with files_of_at_most(100_000):
        result = tiny.run("convert", source, *flags, "--no-verify", "-o", tmp_path / "out")
    assert result.exit_code == 2
    assert "Make room" in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_full_disk_is_named_in_verifying(folder, cache):
    with files_of_at_most(100_000):
        result = tiny.run("verify", folder)
    assert result.exit_code == 2
    assert "XDG_CACHE_HOME" in result.stderr
    assert not list(cache.rglob("*.npy"))


def test_tensors_in_use_keep_no_file_open(source):
    tensor = open_checkpoint(source).tensors["lm_head.weight"]
    before = len(list(Path("/dev/fd").iterdir()))
    rows = [tensor.read_rows(row, row + 1) for row in range(300)]
    assert len(list(Path("/dev/fd").iterdir())) <= before
    np.testing.assert_array_equal(
        np.concatenate(rows), load_file(source / "model.safetensors")["lm_head.weight"][:300]
    )
    assert not rows[0].flags.writeable


def test_the_working_folder_is_not_replaced(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for spelling in (".", tmp_path):
        result = tiny.run("convert", source, "-o", spelling)
        assert (result.exit_code, "working folder" in result.stderr) == (2, True)
    assert Path.cwd() == tmp_path


@pytest.mark.parametrize(
    "words",
    [
        "convert SOURCE -o LOOP",
        "convert SOURCE -o LOOP/inside",
        "convert SOURCE --adapter LOOP",
        "convert LOOP",
        "verify FOLDER -o LOOP",
        "verify FOLDER --text LOOP",
        "compare FOLDER -o LOOP/page.html",
        "split FOLDER --parts 2 -o LOOP",
        "kv save FOLDER --prompt Hello -o LOOP",
        "publish LOOP you/model --dry-run",
        "run LOOP",
    ],
)
def test_a_loop_of_links_is_named(source, folder, tmp_path, words):
    (loop := tmp_path / "circle").symlink_to(loop)
    places = {"SOURCE": source, "FOLDER": folder}
    result = tiny.run(*(places.get(word, word.replace("LOOP", str(loop))) for word in words.split()))
    assert (result.exit_code, "loop of symbolic links" in result.stderr) == (2, True)


def test_ctrl_c_exits_with_130(source, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "pwrite", interrupt)
    result = tiny.run("convert", source, "-o", tmp_path / "out", "--json")
    assert (result.exit_code, list(json.loads(result.stdout))) == (130, ["error"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("convert ./absent --json", "neither a folder"),
        ("convert ./absent --bits many --json", "many"),
        ("kv profile --json", "Missing argument"),
        ("--json", "No such option"),
    ],
)
def test_an_error_is_json_too(words, cause):
    result = tiny.run(*words.split())
    assert result.exit_code == 2
    assert cause in json.loads(result.stdout)["error"]
