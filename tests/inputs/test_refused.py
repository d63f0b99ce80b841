"""Each gets one or two lines that name the cause, status 2, and no output."""

import argparse
import json
import os

import pytest
import torch

from mlx_assay.checkpoint import text
from mlx_assay.checkpoint.formats import shards
from tests import tiny
from tests.inputs.checks import assert_refused, converted, edited_tensors

UP = "model.layers.1.mlp.up_proj.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: file.unlink(), "does not hold"),
        (lambda file: os.truncate(file, file.stat().st_size - 1), "truncated"),
        (lambda file: os.truncate(file, 40), "truncated"),
        (lambda file: os.truncate(file, 0), "truncated"),
        (lambda file: os.truncate(file, file.stat().st_size + 1), "longer"),
        (lambda file: file.write_text(POINTER), "git lfs pull"),
        (lambda file: file.write_text("<!doctype html><title>404</title>"), "not a safetensors file"),
    ],
)
def test_a_spoilt_shard(sharded, tmp_path, spoil, cause):
    [shard] = sharded.glob("model-00002-*")
    spoil(shard)
    assert_refused(sharded, tmp_path, shard.name, cause)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "generation_config.json", INDEX])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (POINTER.encode(), "git lfs pull"),
        (b'{"a": 1,}', "line 1"),
        ("{}".encode("utf-16"), "UTF-8"),
        (b"[]", "object"),
    ],
)
def test_a_spoilt_json_file(sharded, tmp_path, name, content, cause):
    (sharded / name).write_bytes(content)
    assert_refused(sharded, tmp_path, name, cause)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop(UP), ("lacks", UP)),
        (lambda tensors: tensors.update({"score.weight": torch.ones(2, 128)}), ("no place", "score.weight")),
        (lambda tensors: tensors.update({UP: tensors[UP].T}), (UP, "[128, 256]")),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)}), (UP, "int8")),
        (lambda tensors: tensors[UP][3].fill_(torch.nan), (UP, "NaN")),
        (lambda tensors: tensors[UP][3].fill_(-torch.inf), (UP, "infinity")),
    ],
)
@pytest.mark.parametrize("flags", [(), ("--bits", 4)])
def test_a_wrong_tensor(source, tmp_path, change, words, flags):
    with edited_tensors(source) as tensors:
        change(tensors)
    assert_refused(source, tmp_path, *words, flags=flags)


@pytest.mark.parametrize("flags", [(), ("--bits", 4)])
def test_a_value_past_float16(source, tmp_path, flags):
    with edited_tensors(source) as tensors:
        tensors[UP][0, 0] = 1e5
    assert_refused(source, tmp_path, UP, "--dtype float32", flags=("--dtype", "float16", *flags))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "lama"}, ("'lama'", "--model-type llama")),
        ({"model_type": None, "architectures": None}, ("no model_type", "--model-type llama")),
        ({"model_file": "model.py"}, ("model_file", "never run")),
        ({"num_hidden_layers": 10**9}, ("num_hidden_layers", "limit")),
        ({"num_hidden_layers": 3}, ("model.layers.2",)),
        ({"num_hidden_layers": 1}, ("model.layers.1",)),
        ({"hidden_size": 10**12}, ("hidden_size", "limit")),
        ({"vocab_size": 2 * 10**9}, ("[2000000000, 128]",)),
        ({"num_attention_heads": "four"}, ("num_attention_heads",)),
    ],
)
def test_a_wrong_config(source, tmp_path, changes, words):
    tiny.edit_json(source / "config.json", **changes)
    assert_refused(source, tmp_path, *words)


def test_a_head_that_the_definition_cannot_hold(tmp_path):
    source = tiny.save_model(tmp_path / "source", "gemma", tie_word_embeddings=False, head_dim=32)
    assert_refused(source, tmp_path, "lm_head.weight")


def test_gguf(tmp_path):
    (file := tmp_path / "gguf/model-Q4_K_M.GGUF").parent.mkdir()
    file.write_bytes(b"GGUF\x03\0\0\0")
    assert_refused(file, tmp_path, "GGUF")
    assert_refused(file.parent, tmp_path, "GGUF")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_that_holds_code(source, tmp_path, is_zip):
    (source / "model.safetensors").unlink()
    state = {"args": argparse.Namespace(steps=1), UP: torch.ones(2)}
    torch.save(state, source / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert_refused(source, tmp_path, "pytorch_model.bin", "holds code", "argparse.Namespace")


def test_remote_code_is_never_run_to_convert(source, tmp_path):
    (source / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_json(
        source / "config.json",
        auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"},
    )
    converted(source, tmp_path / "known")
    tiny.edit_json(source / "config.json", model_type="homemade")
    assert_refused(source, tmp_path, "homemade")
    tiny.edit_json(source / "config.json", model_type="xverse")
    assert_refused(source, tmp_path, "xverse", "--trust-remote-code")
    converted(source, tmp_path / "trusted", "--trust-remote-code")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name", ["../elsewhere.safetensors", "..\\elsewhere.safetensors", "/elsewhere.safetensors"]
)
def test_an_index_that_points_outside(sharded, tmp_path, name):
    listed = json.loads((sharded / INDEX).read_text())["weight_map"]
    tiny.edit_json(sharded / INDEX, weight_map=listed | {UP: name})
    assert_refused(sharded, tmp_path, name, "outside")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_past_100_mb(source, tmp_path, name):
    (source / name).write_bytes((100_000_001).to_bytes(8, "little"))
    os.truncate(source / name, 100_000_100)
    result = tiny.run("inspect", source)
    assert result.exit_code == 2
    assert name in result.stderr
    assert "100 MB" in result.stderr


@pytest.mark.parametrize("depth", [65, 100_000])
def test_json_nested_too_deep(source, tmp_path, depth):
    (source / "config.json").write_text('{"a":' * depth + "1" + "}" * depth)
    assert_refused(source, tmp_path, "config.json", "64 levels")


def test_too_many_tensors_or_values(source, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_TENSORS", 20)
    assert_refused(source, tmp_path, "20 tensors")
    monkeypatch.setattr(text, "MAX_JSON_VALUES", 10)
    assert_refused(source, tmp_path, "10 JSON values")
