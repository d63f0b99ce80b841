"""The real client against a stand-in Hub."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file

from mlx_assay.convert.record import read_record
from tests import tiny
from tests.hub import Reply
from tests.inputs.checks import assert_refused, assert_right, config_of, converted, edited_tensors

REPO = "acme/tiny"


def weight_downloads(hub):
    requests = hub.seen("download")
    return [
        r.path for r in requests if r.path.endswith((".safetensors", ".bin")) and "range" not in r.headers
    ]


@pytest.mark.parametrize(
    "name", [REPO, f" {REPO} ", f"https://huggingface.co/{REPO}/", f"hf.co/{REPO}/tree/main"]
)
def test_an_id_or_the_address_of_its_page(hub, sharded, tmp_path, logits, name):
    (sharded / "consolidated.safetensors").write_bytes(b"unused")
    repo = hub.serve(REPO, sharded)
    assert_right(name, tmp_path / "out", logits)
    record = read_record(tmp_path / "out")
    assert (record.source, record.revision) == (REPO, repo.sha)
    assert not any("consolidated" in request.path for request in hub.requests)


def test_a_revision_pins_the_commit(hub, source, tmp_path, logits):
    first = hub.serve(REPO, source).sha
    hub.serve(REPO, tiny.save_model(tmp_path / "later", seed=1))
    assert_right(REPO, tmp_path / "out", logits, "--revision", first)
    assert_refused(REPO, tmp_path / "source", "--revision", flags=("--revision", "absent"))


@pytest.mark.parametrize("is_pickled", [False, True])
def test_inspect_downloads_no_weights(hub, tied, is_pickled):
    with edited_tensors(tied) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    if is_pickled:
        torch.save(load_file(tied / "model.safetensors"), tied / "pytorch_model.bin")
        (tied / "model.safetensors").unlink()
    hub.serve(REPO, tied)
    assert tiny.run("inspect", REPO, "--bits", 4).exit_code == 0
    assert weight_downloads(hub) == []
    assert (
        sum(request.sent for request in hub.seen("download"))
        < max(map(len, hub.repos[REPO].files.values())) / 3
    )


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_download_is_held_against_the_hubs_hash(hub, source, tmp_path, logits, name):
    repo = hub.serve(REPO, source, corrupt={name})
    assert_refused(REPO, tmp_path, name, "hash")
    repo.corrupt.clear()
    assert_right(REPO, tmp_path / "out", logits)


def test_a_tied_head_that_only_the_download_shows_to_differ(hub, tied, tmp_path):
    with edited_tensors(tied) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][150] *= -1
    hub.serve(REPO, tied)
    assert_refused(REPO, tmp_path, "lm_head.weight", "Run the command again")
    assert_right(REPO, tmp_path / "out", tiny.torch_logits(tied))
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    ("settings", "name", "words"),
    [({"gated": True}, REPO, "gated"), ({"private": True}, REPO, "private"), ({}, "acme/tniy", "spelling")],
)
def test_a_repo_that_cannot_be_read(hub, source, tmp_path, settings, name, words):
    hub.serve(REPO, source, **settings)
    assert_refused(name, tmp_path, name, words)


def test_a_file_name_that_points_outside(hub, source, tmp_path):
    repo = hub.serve(REPO, source)
    repo.commit(repo.files | {"../tokenizer.model": b""})
    assert_refused(REPO, tmp_path, "../tokenizer.model", "outside")


def test_with_no_network_only_the_cache_serves(hub, source, tmp_path, logits, monkeypatch):
    hub.serve(REPO, source)
    converted(REPO, tmp_path / "online")
    for step in ("info", "tree", "head", "download"):
        hub.fail(step, "drop", times=1000)
    assert_refused("acme/other", tmp_path, "Cannot reach")
    assert_right(REPO, tmp_path / "dropped", logits)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_right(REPO, tmp_path / "offline", logits)


def names_a_newer_commit(hub, patch):
    info = hub._info

    def ahead(request, repo, revision=None):
        reply = info(request, repo, revision)
        return reply if revision else Reply(reply.body | {"sha": "f" * 40})

    patch.setattr(hub, "_info", ahead)


def answers_ranges(answer):
    def mirror(hub, patch):
        download = hub._download

        def ranged(request, **parts):
            if "range" not in request.headers:
                return download(request, **parts)
            return answer(download(request, **parts))

        patch.setattr(hub, "_download", ranged)

    return mirror


def lists(change):
    def mirror(hub, patch):
        tree = hub._tree
        patch.setattr(hub, "_tree", lambda *a, **k: Reply([change(entry) for entry in tree(*a, **k).body]))

    return mirror


MIRRORS = {
    "names a newer commit than it serves": names_a_newer_commit,
    "forbids ranges": answers_ranges(lambda reply: Reply({}, 403)),
    "fails on ranges": answers_ranges(lambda reply: Reply({}, 502)),
    "shortens ranges": answers_ranges(lambda reply: reply._replace(body=reply.body[:100])),
    "lists pointers": lists(lambda entry: entry | {"lfs": None, "size": 134} if "lfs" in entry else entry),
    "lists no hashes": lists(lambda entry: entry | {"lfs": None, "oid": ""}),
}


@pytest.mark.parametrize("mirror", MIRRORS)
def test_what_the_hubs_client_fetches_from_a_mirror_converts(
    hub, source, tmp_path, logits, mirror, monkeypatch
):
    repo = hub.serve(REPO, source)
    MIRRORS[mirror](hub, monkeypatch)
    theirs = Path(snapshot_download(REPO, cache_dir=tmp_path / "their-cache"))
    assert (theirs / "model.safetensors").read_bytes() == repo.files["model.safetensors"]
    repo.corrupt.add("model.safetensors")
    assert_refused(REPO, source, "hash")
    repo.corrupt.clear()
    assert_right(REPO, tmp_path / "out", logits)


@pytest.mark.parametrize("status", [401, 429])
def test_the_cache_serves_when_the_hub_refuses(hub, source, tmp_path, logits, status):
    hub.serve(REPO, source)
    converted(REPO, tmp_path / "online")
    for step in ("info", "tree", "head", "download"):
        hub.fail(step, status, times=1000)
    assert_right(REPO, tmp_path / "refused", logits)
