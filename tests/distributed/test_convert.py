"""Conversion on several ranks, and from a source that is never on the disk whole."""

import json
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from mlx_assay.checkpoint.locate import streamed_source
from mlx_assay.convert import convert
from mlx_assay.convert.record import file_sha256
from mlx_assay.errors import InputError
from tests import tiny
from tests.distributed import ring

REPO = "ada/moe"
FLAGS = ("--bits", 4, "--group-size", 32, "--no-verify")


def hashes(folder):
    return {file.name: file_sha256(file) for file in folder.iterdir()}


def fetched(hub):
    """How many times each weight file was downloaded. A header is read by its range."""
    whole = (
        request.path.rpartition("/")[2] for request in hub.seen("download") if "range" not in request.headers
    )
    return Counter(name for name in whole if name.endswith(".safetensors"))


def disk(*folders):
    files = (file for folder in folders for file in Path(folder).rglob("*"))
    return sum(file.lstat().st_size for file in files if file.is_file() and not file.is_symlink())


@pytest.fixture
def shards(made, hub, tmp_path, monkeypatch):
    """The size of each weight file of REPO."""
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    files = hub.serve(REPO, made("sharded")).files
    sizes = {name: len(content) for name, content in files.items() if name.endswith(".safetensors")}
    assert len(sizes) >= 10
    return sizes


def usual(tmp_path):
    return hashes(convert(REPO, tmp_path / "usual", bits=4, group_size=32).folder)


def test_streaming_holds_few_shards_and_gives_the_same_bytes(hub, shards, tmp_path, monkeypatch):
    peaks, download = [], huggingface_hub.hf_hub_download

    def measured(*arguments, **named):
        path = download(*arguments, **named)
        # The output has its full length from the start, so the peaks come as downloads end.
        peaks.append(disk(tmp_path, constants.HF_HUB_CACHE))
        return path

    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub, "hf_hub_download", measured)
        assert tiny.run("convert", REPO, "-o", tmp_path / "out", "--stream", *FLAGS).exit_code == 0
    assert max(peaks) <= disk(tmp_path / "out") + 3 * max(shards.values()) < sum(shards.values())
    assert fetched(hub) == dict.fromkeys(shards, 1)
    assert not [
        *Path(constants.HF_HUB_CACHE).rglob("*.safetensors"),
        *tmp_path.glob("assets/**/*.safetensors"),
    ]
    assert hashes(tmp_path / "out") == usual(tmp_path)


def test_verify_streams_the_source_too(hub, shards, tmp_path, monkeypatch):
    folder = convert(REPO, tmp_path / "out", bits=8, stream=True).folder
    held, download = [], huggingface_hub.hf_hub_download

    def counted(*arguments, **named):
        path = download(*arguments, **named)
        held.append(len(list(tmp_path.glob("assets/**/*.safetensors"))))
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", counted)
    assert tiny.run("verify", folder, "--stream").exit_code == 0
    assert max(held) == 2
    assert not list(Path(constants.HF_HUB_CACHE).rglob("*.safetensors"))


def test_a_source_that_would_fill_the_disk_is_pointed_to_streaming(hub, shards, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=sum(shards.values())))
    with pytest.raises(InputError, match="Add --stream"):
        convert(REPO, tmp_path / "out", bits=4)
    assert not fetched(hub)
    assert convert(REPO, tmp_path / "out", bits=4, stream=True).files


def test_a_failed_download_loses_no_streamed_work(hub, shards, tmp_path):
    hub.repos[REPO].corrupt.add(sorted(shards)[-2])
    with pytest.raises(InputError, match="same command resumes"):
        convert(REPO, tmp_path / "out", bits=4, group_size=32, stream=True)
    hub.repos[REPO].corrupt.clear()
    hub.requests.clear()
    convert(REPO, tmp_path / "out", bits=4, group_size=32, stream=True)
    assert sorted(fetched(hub)) == sorted(shards)[-2:]
    assert hashes(tmp_path / "out") == usual(tmp_path)


def test_streaming_reads_the_users_cache_and_deletes_nothing_there(hub, shards, tmp_path):
    mine = [Path(huggingface_hub.hf_hub_download(REPO, name)) for name in sorted(shards)[1:5]]
    convert(REPO, tmp_path / "out", bits=4, group_size=32, stream=True)
    assert fetched(hub) == dict.fromkeys(shards, 1)
    assert all(file.stat().st_size == shards[file.name] for file in mine)


def test_streaming_clears_a_killed_runs_files_and_keeps_a_live_runs(shards, tmp_path):
    with streamed_source(REPO, None) as live:
        kept = live.path(min(shards))
        (left := kept.parent.with_name("killed")).mkdir()
        with streamed_source(REPO, None):
            assert (kept.exists(), left.exists()) == (True, False)
    assert not kept.exists()


def test_streaming_leaves_a_local_source_alone(made, tmp_path):
    before = hashes(made("sharded"))
    assert convert(made("sharded"), tmp_path / "out", stream=True).files
    assert hashes(made("sharded")) == before


def test_ranks_write_the_bytes_of_one_process(made, launch, hub, shards, tmp_path):
    def command(source, output, *flags):
        return {"arguments": list(map(str, ["convert", source, "-o", tmp_path / output, *FLAGS, *flags]))}

    results = launch(
        2,
        {
            "hub": command(REPO, "hub", "--stream", "--json"),
            "again": command(REPO, "hub"),
            "one shard": command(made("llama"), "llama"),
            "options": [command(REPO, "never"), command(REPO, "never", "--dtype", "float16")],
            "calibrated": command(REPO, "never", "--method", "calibrated"),
        },
    )
    # With no cache to share, a file that both ranks read would have been fetched twice.
    assert fetched(hub) == dict.fromkeys(shards, 1)
    assert hashes(tmp_path / "hub") == usual(tmp_path)
    assert hashes(tmp_path / "llama") == hashes(made("llama", 4))
    assert json.loads("".join(rank["stdout"] for rank in results["hub"]))["folder"] == str(tmp_path / "hub")
    assert "is up to date" in results["again"][0]["stderr"]
    for case, message in (("options", "differ in the option dtype"), ("calibrated", "on one machine")):
        assert all(rank["status"] == 2 and message in rank["stderr"] for rank in results[case])
    assert not list(tmp_path.glob("*never*"))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_ends_the_other_and_a_rerun_does_only_the_rest(hub, shards, tmp_path, victim):
    arguments = [*ring.COMMAND, "convert", REPO, "-o", tmp_path / "out", "--stream", *FLAGS]
    answer, reached = hub.answer, threading.Event()
    # Rank 0's third file, or rank 1's last.
    fatal = sorted(shards)[-1 if victim else 2]

    def killing(method, target, headers, body):
        if method == "GET" and target.endswith(fatal) and "range" not in headers and not reached.is_set():
            ranks[victim].kill()
            reached.set()
        return answer(method, target, headers, body)

    hub.answer = killing
    with ring.started([arguments] * 2) as ranks:
        assert ring.ended(ranks[victim]).status == -signal.SIGKILL
        status, _, stderr = ring.ended(ranks[1 - victim], timeout=30)
    assert (status, "lost another rank" in stderr, "Traceback" in stderr) == (1, True, False)
    assert not (tmp_path / "out").exists()

    finished = sorted(shards)[-2 if victim else 0]
    hub.requests.clear()
    if victim:
        assert [rank.status for rank in ring.run([arguments] * 2)] == [0, 0]
    else:
        convert(REPO, tmp_path / "out", bits=4, group_size=32, stream=True)
    assert fatal in fetched(hub)
    assert finished not in fetched(hub)
    assert hashes(tmp_path / "out") == usual(tmp_path)


def test_ranks_without_a_shared_folder_are_told_so(made, tmp_path):
    ranks = [[*ring.COMMAND, "convert", made("llama"), "-o", tmp_path / name, *FLAGS] for name in "ab"]
    first, second = ring.run(ranks)
    assert (first.status, second.status) == (1, 2)
    assert "a disk that all of them share" in second.stderr
    assert not (tmp_path / "a").exists()


def test_a_rank_that_nobody_joins_says_so_and_fails():
    waiting = "from mlx_assay.distributed import ranks; ranks._JOIN_SECONDS = 0.5; ranks.this_rank()"
    [(status, _, stderr)] = ring.run([["-c", waiting], None])
    assert (status, "did not join" in stderr) == (1, True)


def test_mlx_launch_with_one_host_converts_alone(made, tmp_path):
    launcher = [
        Path(sys.executable).with_name("mlx.launch"),
        "--backend",
        "ring",
        "--hosts",
        "127.0.0.1",
        "--",
    ]
    command = [sys.executable, *ring.COMMAND, "convert", made("llama"), "-o", tmp_path / "out", *FLAGS]
    subprocess.run(list(map(str, launcher + command)), stdin=subprocess.DEVNULL, check=True, timeout=100)
    assert hashes(tmp_path / "out") == hashes(made("llama", 4))
