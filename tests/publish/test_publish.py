import json

import pytest

from mlx_assay.publish import publish
from mlx_assay.verify import read_report, verify
from tests import tiny
from tests.hub import READ_TOKEN, WRITE_TOKEN, sha256

REPO = "ada/tiny-8bit"
WRITES = ("create", "preupload", "batch", "put", "complete", "commit", "settings")
MODEL = {"model.safetensors", "model.safetensors.index.json", "config.json", "generation_config.json"}
MODEL |= {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "LICENSE"}
OURS = {"README.md", "parity.json", "parity.html", "parity.png", "recipe.toml", "conversion.json"}


def refused(hub, folder, status, *flags):
    result = tiny.run("publish", folder, REPO, *flags)
    assert result.exit_code == status and not hub.repos and not hub.seen(*WRITES)
    return result.stderr


def mark_failed(folder):
    tiny.edit_json(folder / "parity.json", passed=False, verdict="Layer 1 is wrong.")


def test_one_private_commit_holds_the_model_and_no_stray_file(hub, folder):
    for stray in ("notes.txt", ".env", "train.py", "tokenizer.json.bak", "tokenizer copy.json", "args.json"):
        (folder / stray).write_text("{}")
    result = tiny.run("publish", folder, "tiny-8bit", "--json")
    repo = hub.repos[REPO]
    assert json.loads(result.stdout)["commit"] == repo.sha and "train.py" in result.stderr
    assert repo.private and len(hub.seen("commit")) == 1
    assert repo.files.keys() == MODEL | OURS | {".gitattributes"}
    assert repo.files["model.safetensors"] == (folder / "model.safetensors").read_bytes()
    assert json.loads(repo.files["parity.json"])["files"] == {
        name: sha256(repo.files[name]) for name in MODEL
    }


def test_no_local_path_user_name_or_token_is_uploaded(hub, verified):
    publish(verified, REPO)
    assert b"grace-hopper" in (verified / "tokenizer_config.json").read_bytes()
    for name, content in hub.repos[REPO].files.items():
        for secret in ("grace-hopper", str(verified.parents[1]), WRITE_TOKEN):
            assert secret.encode() not in content, name
    assert b'source = "./tiny-llama"' in hub.repos[REPO].files["recipe.toml"]


@pytest.mark.parametrize(
    ("text", "cause"), [("Log in with {token}", "token"), ("In {folder}.", "local path")]
)
def test_a_secret_in_the_users_own_text_is_refused(hub, folder, text, cause):
    (folder / "README.md").write_text(text.format(token=WRITE_TOKEN, folder=folder))
    message = refused(hub, folder, 2)
    assert "README.md holds" in message and cause in message and WRITE_TOKEN not in message


def test_code_that_a_config_names_is_uploaded(hub, folder):
    tiny.edit_json(folder / "generation_config.json", auto_map={"AutoProcessor": "processing.Processor"})
    (folder / "processing.py").write_text("from .tiles import cut")
    (folder / "tiles.py").write_text("")
    (folder / "finetune.py").write_text("")
    files = publish(folder, REPO, dry_run=True, override_gate=True).files
    assert [name for name in files if name.endswith(".py")] == ["processing.py", "tiles.py"]


def test_a_failed_report_uploads_nothing(hub, folder):
    mark_failed(folder)
    assert "Layer 1 is wrong" in refused(hub, folder, 1)
    refused(hub, folder, 1, "--dry-run")


@pytest.mark.parametrize("has_report", [True, False])
def test_one_changed_bit_of_the_weights_uploads_nothing(hub, folder, has_report):
    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[-1000] ^= 1
    (folder / "model.safetensors").write_bytes(weights)
    if not has_report:
        (folder / "parity.json").unlink()
    assert "model.safetensors changed" in refused(hub, folder, 1)


def test_a_config_that_was_changed_is_verified_anew_and_fails(hub, folder):
    tiny.edit_json(folder / "config.json", rope_theta=500.0, drop=["rope_parameters"])
    assert "config.json changed" in refused(hub, folder, 1)
    assert read_report(folder).first_divergence


def test_a_stale_report_keeps_its_limit(hub, folder):
    assert not verify(folder, max_kl=1e-9).passed
    tiny.edit_json(folder / "generation_config.json", temperature=0.5)
    refused(hub, folder, 1)
    assert not read_report(folder).changed_files(folder)


def test_a_folder_without_a_report_is_verified(hub, folder):
    (folder / "parity.json").unlink()
    publish(folder, REPO)
    assert json.loads(hub.repos[REPO].files["parity.json"])["passed"]


def test_weights_that_change_during_the_upload_are_not_committed(hub, folder):
    def damage():
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(-8, 2)
            file.write(b"damaged!")

    hub.fail("create", damage)
    assert tiny.run("publish", folder, REPO).exit_code == 1 and not hub.seen("commit")


def test_an_override_shows_on_the_card_and_takes_the_old_report_away(hub, folder):
    mark_failed(folder)
    assert "failed its parity check" in publish(folder, REPO, override_gate=True).card
    tiny.edit_json(folder / "config.json", rope_theta=500.0)
    assert tiny.run("publish", folder, REPO, "--override-gate").exit_code == 0
    files = hub.repos[REPO].files
    assert b"Not verified" in files["README.md"] and not [name for name in files if "parity" in name]


def test_the_files_of_the_old_model_go_in_the_same_commit(hub, folder, tmp_path):
    gone = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "tokenizer.model"]
    kept = ["NOTICE", "demo.py", "samples/model.safetensors", "banner.png"]
    (tmp_path / "old" / "samples").mkdir(parents=True)
    for name in gone + kept:
        (tmp_path / "old" / name).write_text("old")
    repo = hub.serve(REPO, tmp_path / "old")
    publish(folder, REPO)
    assert len(repo.commits) == 2 and repo.files.keys() == MODEL | OURS | set(kept)


def test_a_rerun_sends_only_what_is_missing(hub, folder):
    first = publish(folder, REPO)
    hub.requests.clear()
    assert publish(folder, REPO) == first and not hub.seen(*WRITES)
    (folder / "README.md").write_text("Mine.")
    publish(folder, REPO, public=True)
    [commit] = hub.seen("commit")
    assert [json.loads(line)["value"].get("path") for line in commit.body.splitlines()] == [None, "README.md"]
    assert not hub.seen("put") and not hub.repos[REPO].private


def test_a_pull_request_leaves_main_alone_and_is_opened_once(hub, folder, tmp_path):
    (tmp_path / "card").mkdir()
    (tmp_path / "card" / "README.md").write_text("Coming soon.")
    repo = hub.serve(REPO, tmp_path / "card")
    before = repo.sha
    hub.fail("commit", "lost")
    assert publish(folder, REPO, pull_request=True).url.endswith("/discussions/1")
    publish(folder, REPO, pull_request=True)
    assert repo.sha == before and len(repo.pull_requests) == 1
    assert "parity.json" in repo.commits[repo.refs["refs/pr/1"]]


def test_a_repo_that_ends_up_with_other_bytes_is_reported(hub, folder):
    def spoil():
        hub.blobs[sha256((folder / "model.safetensors").read_bytes())] = b"other bytes"

    hub.fail("commit", spoil)
    result = tiny.run("publish", folder, REPO)
    assert result.exit_code == 1 and "differs from what was sent, in model.safetensors" in result.stderr


def test_a_dry_run_needs_no_login_and_writes_nothing(hub, folder, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    result = tiny.run("publish", folder, REPO, "--dry-run")
    assert result.exit_code == 0 and not hub.seen(*WRITES)
    assert all(name in result.stdout for name in MODEL | OURS) and "library_name: mlx" in result.stdout


@pytest.mark.parametrize(
    ("token", "repo", "cause"),
    [
        ("", REPO, "not logged in"),
        (READ_TOKEN, REPO, "read-only"),
        ("hf_revoked", REPO, "does not accept"),
        ("hf_pästed", REPO, "characters"),
        (WRITE_TOKEN, "ada/my model", "not a repo name"),
        (WRITE_TOKEN, "a/b/c", "not a repo name"),
        (WRITE_TOKEN, "someone-else/model", "cannot create repos under someone-else"),
        (WRITE_TOKEN, "read-only-org/model", "cannot create"),
    ],
)
def test_access_is_refused_before_any_long_work(hub, folder, monkeypatch, token, repo, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    (folder / "parity.json").unlink()
    result = tiny.run("publish", folder, repo)
    assert result.exit_code == 2 and cause in result.stderr and len(result.stderr.splitlines()) == 1
    assert not (folder / "parity.json").exists() and not hub.seen(*WRITES)


def test_a_folder_that_is_not_an_mlx_model_is_refused(hub, verified):
    assert "not an MLX folder" in refused(hub, verified.with_name("tiny-llama"), 2)
    assert "not a folder" in refused(hub, verified / "absent", 2)


def test_convert_uploads_what_passes_and_checks_access_first(hub, verified, tmp_path, monkeypatch):
    def convert(name, *flags):
        source = verified.with_name("tiny-llama")
        return tiny.run(
            "convert", "--hf-path", source, "--mlx-path", tmp_path / name, "--upload-repo", REPO, *flags
        )

    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", READ_TOKEN)
        assert convert("never", "-q").exit_code == 2 and not (tmp_path / "never").exists()
    with monkeypatch.context() as patch:
        patch.setattr("mlx_assay.verify.api.DEFAULT_MAX_KL", 1e-9)
        assert convert("lossy", "-q").exit_code == 1 and not hub.repos
    assert convert("good", "-q").exit_code == 0
    assert hub.repos[REPO].files["model.safetensors"] == (tmp_path / "good/model.safetensors").read_bytes()
