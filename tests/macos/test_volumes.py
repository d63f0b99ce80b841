"""Shares, exFAT, disks that ignore letter case, and the files that macOS leaves about."""

import errno
import fcntl
import os
import shutil
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants

from mlx_assay import disk
from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.checkpoint.source import FolderSource
from mlx_assay.convert import convert
from mlx_assay.convert.write.staging import staged
from mlx_assay.errors import InputError
from mlx_assay.publish import publish
from mlx_assay.quantize.calibration.workspace import kept_tensors
from mlx_assay.reference.cache import reference_cache
from mlx_assay.verify import verify
from tests import tiny

APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        \xff\xb0"


def litter(folder):
    for entry in [folder, *folder.rglob("*")]:
        if entry.is_dir():
            for name in (".DS_Store", "._.DS_Store"):
                (entry / name).write_bytes(APPLE_DOUBLE)
        if entry != folder:
            entry.with_name(f"._{entry.name}").write_bytes(APPLE_DOUBLE)


def names(folder):
    return sorted(entry.name for entry in folder.iterdir())


def test_a_share_takes_an_output_and_keeps_no_lock(original, converted, tmp_path, share, monkeypatch):
    monkeypatch.setattr(disk, "_SYNC_BYTES", 10_000)
    (tmp_path / "out").mkdir()
    convert(original, tmp_path / "out", bits=8)
    assert (names(tmp_path), names(tmp_path / "out")) == (["out"], names(converted))


def test_a_share_holds_the_reference_cache(share):
    with reference_cache() as cache:
        draft = cache.draft()
        draft["logits"] = np.arange(3)
        cache.store("key", draft)
    with reference_cache() as cache:
        assert cache.get("key")["logits"].tolist() == [0, 1, 2]
    assert names(disk.cache_folder("reference")) == ["key"]


def test_a_share_holds_a_streamed_source(hub, original, tmp_path, share):
    hub.serve("acme/tiny", original)
    convert("acme/tiny", tmp_path / "out", stream=True)
    assert not names(Path(constants.HF_ASSETS_CACHE, "mlx-assay", "streamed"))


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOTSUP])
def test_runs_are_kept_apart_on_a_volume_with_no_locks(tmp_path, monkeypatch, code):
    flock, volume, local = fcntl.flock, tmp_path / "volume", tmp_path / "local"
    local.mkdir()

    def lock_locally(descriptor, mode):
        if os.fstat(descriptor).st_ino not in {entry.stat().st_ino for entry in local.iterdir()}:
            raise OSError(code, os.strerror(code))
        flock(descriptor, mode)

    monkeypatch.setattr(fcntl, "flock", lock_locally)
    monkeypatch.setattr(tempfile, "tempdir", str(local))
    with staged(volume / "out", "job"):
        for spelling in ("out", "OUT"):
            with pytest.raises(InputError, match="Another run"), staged(volume / spelling, "job"):
                pass
    assert (names(volume), names(local)) == (["out"], [])


def test_a_shared_lock_lasts_until_its_last_holder_leaves(tmp_path):
    with disk.locked(tmp_path / "entry", wait=False, shared=True):
        with disk.locked(tmp_path / "entry", wait=False, shared=True):
            pass
        with pytest.raises(BlockingIOError), disk.locked(tmp_path / "entry", wait=False):
            pass
    assert not names(tmp_path)


def test_a_lock_that_was_removed_during_the_wait_is_taken_again(tmp_path, monkeypatch):
    flock = fcntl.flock

    def as_the_holder_leaves(descriptor, mode):
        monkeypatch.setattr(fcntl, "flock", flock)
        (tmp_path / "entry.lock").unlink()

    monkeypatch.setattr(fcntl, "flock", as_the_holder_leaves)
    with disk.locked(tmp_path / "entry", wait=True):  # noqa: SIM117
        with pytest.raises(BlockingIOError), disk.locked(tmp_path / "entry", wait=False):
            pass


def test_macos_files_change_nothing_from_source_to_hub(hub, source, tmp_path):
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tools.jinja").write_text(tiny.CHAT_TEMPLATE)
    clean, out = convert(source, tmp_path / "clean", bits=8), tmp_path / "out"
    out.mkdir()
    litter(source)
    litter(out)
    assert convert(source, out, bits=8).files == clean.files
    litter(out)
    assert verify(out).passed
    repo = hub.serve("ada/tiny", out)
    repo.commit(repo.files | {"._training_args.bin": APPLE_DOUBLE, "._old.gguf": APPLE_DOUBLE})
    assert not any(map(disk.is_metadata, open_checkpoint("ada/tiny").source.files))
    publish(out, "ada/tiny")
    publish(out, "ada/new")
    assert "additional_chat_templates/tools.jinja" in hub.repos["ada/new"].files
    assert not any(map(disk.is_metadata, hub.repos["ada/new"].files))


def test_a_calibration_keeps_its_results_among_them(tmp_path):
    disk.write_array(tmp_path / "head.scales.npy", np.ones((2, 2)))
    litter(tmp_path)
    assert list(kept_tensors(tmp_path)) == ["head.scales"]


def test_work_is_cleared_where_attributes_vanish_with_their_file(tmp_path, monkeypatch):
    unlink = os.unlink

    def unlink_both(path, **options):
        unlink(path, **options)
        # Whichever is listed first, the other is gone when its turn comes.
        if other := {"journal": "._journal", "._journal": "journal"}.get(path):
            unlink(other, **options)

    with staged(tmp_path / "out", "job") as stage:
        for name in ("journal", "._journal"):
            (stage.work / name).touch()
        monkeypatch.setattr(os, "unlink", unlink_both)
    assert names(tmp_path) == ["out"]


def test_an_edit_is_seen_where_file_times_do_not_move(source, monkeypatch):
    stat = Path.stat

    def on_exfat(path, **options):
        times = dict.fromkeys(("st_mtime_ns", "st_ctime_ns"), 2 * 10**9)
        return os.stat_result(tuple(stat(path, **options)), times)

    monkeypatch.setattr(Path, "stat", on_exfat)
    monkeypatch.setattr("mlx_assay.checkpoint.source._HASHED_BYTES", 100_000, raising=False)
    first = open_checkpoint(source).fingerprint()
    assert open_checkpoint(source).fingerprint() == first
    template = source / "chat_template.jinja"
    template.write_text(template.read_text().replace("assistant", "ASSISTANT"))
    second = open_checkpoint(source).fingerprint()
    tuned = tiny.save_model(source.with_name("tuned"), seed=1, dtype=torch.float32)
    shutil.copyfile(tuned / "model.safetensors", source / "model.safetensors")
    assert len({first, second, open_checkpoint(source).fingerprint()}) == 3


def test_files_that_a_mac_cannot_tell_apart_are_written_once(hub, original, tmp_path):
    repo = hub.serve("acme/tiny", original)
    repo.commit(repo.files | {"Tokenizer.json": b"{}"})
    made = convert("acme/tiny", tmp_path / "out")
    assert [name for name in made.files if name.lower() == "tokenizer.json"] == ["tokenizer.json"]
    assert any("Tokenizer.json is left out" in note for note in made.notes)


def test_a_folder_is_known_under_another_spelling(tmp_path, monkeypatch):
    (tmp_path / "model" / "notes").mkdir(parents=True)
    if not (tmp_path / "MODEL").exists():
        (tmp_path / "MODEL").symlink_to("model")
    monkeypatch.setattr(Path, "resolve", Path.absolute)
    assert disk.is_within(tmp_path / "model" / "notes", tmp_path / "MODEL")
    assert not disk.is_within(tmp_path, tmp_path / "MODEL")


def test_an_accent_that_is_listed_apart_is_composed(tmp_path, monkeypatch):
    composed, apart = (
        tmp_path / unicodedata.normalize(form, "modèle.safetensors") for form in ("NFC", "NFD")
    )
    composed.touch()
    if not apart.exists():
        apart.symlink_to(composed)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "iterdir", lambda _: iter([apart]))
        assert list(FolderSource(tmp_path).files) == [composed.name]
