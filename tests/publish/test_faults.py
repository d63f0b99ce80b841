"""Whatever goes wrong, a repo holds the old model or the new one, and a rerun makes no second commit."""

import subprocess
import sys
from functools import partial

import pytest

from mlx_assay.publish import publish
from tests import tiny
from tests.hub import Refusal

REPO = "ada/tiny-8bit"
STEPS = ("whoami", "auth_check", "info", "head", "download", "validate", "tree")
STEPS += ("preupload", "batch", "put", "complete", "verify", "commit")
OLD = {"README.md": b"My card.\n", "config.json": b'{"quantization": {"bits": 4}}'}
OLD["model-00001-of-00001.safetensors"] = b"old"


@pytest.fixture
def repo(hub, tmp_path):
    for name, content in OLD.items():
        (tmp_path / name).write_bytes(content)
    return hub.serve(REPO, tmp_path, private=True)


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing is most of the time of each of these many uploads."""
    monkeypatch.setattr("mlx_assay.publish.contents.render", lambda report: "")
    monkeypatch.setattr("mlx_assay.publish.api.parity_plot", lambda report: None)


def assert_replaced_in_one_commit(repo, folder):
    old, new = repo.commits.values()
    assert old == OLD and "model-00001-of-00001.safetensors" not in new and b"My card." in new["README.md"]
    assert all(new[name] == (folder / name).read_bytes() for name in ("model.safetensors", "config.json"))


@pytest.mark.parametrize("how", [429, 500, "drop", "lost"])
@pytest.mark.parametrize("step", STEPS)
def test_a_passing_fault_is_ridden_out(hub, repo, verified, no_plot, step, how):
    hub.fail(step, how, times=1 if how == "lost" else 2)
    publish(verified, REPO)
    assert hub.seen(step)
    assert_replaced_in_one_commit(repo, verified)


@pytest.mark.parametrize("how", [429, 500, "drop", "lost"])
def test_a_fault_in_creating_the_repo_is_ridden_out(hub, verified, no_plot, how):
    hub.fail("create", how)
    publish(verified, REPO)
    assert hub.repos[REPO].private and len(hub.seen("commit")) == 1


# A blob is stored before its `verify`, so the next try skips that step.
@pytest.mark.parametrize("step", [step for step in STEPS if step != "verify"])
def test_a_lasting_fault_changes_nothing_and_the_rerun_finishes(hub, repo, verified, no_plot, step):
    hub.fail(step, 500, times=10_000)
    result = tiny.run("publish", verified, REPO)
    assert result.exit_code == 2 and "same command again" in result.stderr and repo.files == OLD
    hub.fail(step, None)
    publish(verified, REPO)
    assert_replaced_in_one_commit(repo, verified)


def kill(process, then):
    process.kill()
    return then


def test_a_kill_at_each_step_in_turn(hub, repo, verified):
    """The last request is carried out, so the commit is made and never heard of."""
    for step in ("preupload", "batch", "put", "complete", "verify", "commit"):
        assert repo.files == OLD
        command = [sys.executable, "-m", "mlx_assay", "publish", verified, REPO]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            hub.fail(step, partial(kill, process, "lost" if step == "commit" else "drop"))
        assert process.returncode == -9, step
        hub.settle()
    assert_replaced_in_one_commit(repo, verified)
    hub.requests.clear()
    publish(verified, REPO)
    assert not hub.seen("put", "commit")


def test_the_wait_that_the_hub_asks_for_is_kept(hub, repo, verified, no_plot, waits):
    def slow_down():
        raise Refusal(429, headers={"Retry-After": "42"})

    hub.fail("commit", slow_down)
    publish(verified, REPO)
    assert waits == [42]


def test_a_commit_by_someone_else_meanwhile_is_built_on(hub, repo, verified, no_plot):
    def add_a_shard():
        repo.commit(repo.files | {"model-00002-of-00002.safetensors": b"theirs", "notes.md": b"theirs"})

    hub.fail("commit", add_a_shard)
    publish(verified, REPO)
    assert "notes.md" in repo.files and [name for name in repo.files if name.startswith("model-")] == []
