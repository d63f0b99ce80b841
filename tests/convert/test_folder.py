import errno
import hashlib
import itertools
import json
import os
import shutil
from collections import namedtuple

import numpy as np
import pytest

from mlx_assay.convert import convert, plan
from mlx_assay.convert.record import RECORD, read_record
from mlx_assay.convert.write import encode, rows
from mlx_assay.convert.write.staging import staged
from mlx_assay.errors import InputError
from tests import tiny


class Killed(BaseException):
    pass


def hashes(folder):
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}


@pytest.fixture(autouse=True)
def small_shards_and_pieces(monkeypatch):
    monkeypatch.setattr(plan, "MAX_SHARD_BYTES", 80_000)
    monkeypatch.setattr(encode, "PIECE_ELEMENTS", 5000)


@pytest.fixture
def whole(llama, tmp_path_factory):
    return hashes(convert(llama, tmp_path_factory.mktemp("whole"), bits=4).folder)


def stop_writing(monkeypatch, after, error):
    """Let `after` writes through and tear the next one."""
    count, pwrite = itertools.count(), os.pwrite

    def failing(descriptor, data, offset):
        if next(count) < after:
            return pwrite(descriptor, data, offset)
        pwrite(descriptor, data[: len(data) // 2], offset)
        raise error

    monkeypatch.setattr(os, "pwrite", failing)


def kill(source, output, after, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        stop_writing(patch, after, Killed)
        convert(source, output, **options)
    assert not output.exists()
    assert not list(output.parent.glob(".*.partial/**/config.json"))


def test_a_sharded_folder_gives_pytorchs_logits_and_its_own_hashes(mixtral, tmp_path):
    result = convert(mixtral, tmp_path / "out")
    assert len(list(result.folder.glob("model-*.safetensors"))) > 3
    np.testing.assert_allclose(tiny.stock_logits(result.folder), tiny.torch_logits(mixtral), atol=1e-4)
    assert result.files.items() <= hashes(result.folder).items()
    assert result.bytes == sum(file.stat().st_size for file in result.folder.glob("*.safetensors"))
    assert [entry.name for entry in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("after", [0, 1, 7, 60, 150, 220])
def test_a_killed_run_resumes_to_the_same_bytes(llama, tmp_path, whole, after):
    kill(llama, tmp_path / "out", after, bits=4)
    assert hashes(convert(llama, tmp_path / "out", bits=4).folder) == whole


def test_resuming_skips_finished_tensors_but_not_damaged_ones(llama, tmp_path, whole, monkeypatch):
    kill(llama, tmp_path / "out", 220, bits=4)
    [second] = tmp_path.glob(".out.partial/folder/model-00002-*")
    second.write_bytes(second.read_bytes()[:-9] + bytes(9))
    redone = set()

    def recording(piece, weights):
        redone.add(piece.tensor.name)
        return encode.encode(piece, weights)

    monkeypatch.setattr(rows, "encode", recording)
    assert hashes(convert(llama, tmp_path / "out", bits=4).folder) == whole
    assert "model.embed_tokens.weight" not in redone


def test_other_options_start_over(llama, tmp_path, whole):
    kill(llama, tmp_path / "out", 200, bits=4, dtype="float16")
    assert hashes(convert(llama, tmp_path / "out", bits=4).folder) == whole


def test_a_changed_source_starts_over(tmp_path):
    source = tiny.save_model(tmp_path / "source")
    kill(source, tmp_path / "out", 200, bits=4)
    tiny.save_model(source, seed=1)
    assert convert(source, tmp_path / "out", bits=4).files == convert(source, tmp_path / "new", bits=4).files


def test_a_disk_that_fills_up_is_explained_and_resumed(llama, tmp_path, whole):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="disk filled up"):
        stop_writing(patch, 100, OSError(errno.ENOSPC, "No space left on device"))
        convert(llama, tmp_path / "out", bits=4)
    assert not (tmp_path / "out").exists()
    assert hashes(convert(llama, tmp_path / "out", bits=4).folder) == whole


def test_too_little_disk_is_refused_before_writing(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(InputError, match=r"1\.0 kB are free"):
        convert(llama, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_two_runs_on_one_output_do_not_mix(llama, tmp_path):
    with staged(tmp_path / "out", "first") as stage:
        (stage.folder / "mine").touch()
        with pytest.raises(InputError, match="Another run"):
            convert(llama, tmp_path / "out")
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["mine"]


def test_a_finished_folder_is_kept_for_the_same_job_only(llama, tmp_path):
    first = convert(llama, tmp_path / "out", bits=4)
    assert convert(llama, tmp_path / "out", bits=4) == first
    with pytest.raises(InputError, match="already holds"):
        convert(llama, tmp_path / "out", bits=8)
    tiny.edit_json(first.folder / "config.json", rope_theta=5.0)
    with pytest.raises(InputError, match="already holds"):
        convert(llama, tmp_path / "out", bits=4)


def test_a_record_from_a_newer_release_is_refused(tmp_path):
    (tmp_path / RECORD).write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="newer"):
        read_record(tmp_path)
