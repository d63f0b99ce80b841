"""Open files, sleep, wired memory, and Metal's limit on waiting."""

import io
import json
import os
import shutil
import subprocess
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.convert.write import encode
from mlx_assay.distributed import pipeline, tensor
from mlx_assay.distributed.ranks import ALONE, Ranks
from mlx_assay.models.assembly import lazy_model, lazy_weights
from mlx_assay.models.parts.model import lazy_part
from mlx_assay.reference.cache import Arrays
from tests import tiny


def test_hundreds_of_shards_load(converted, tmp_path, few_open_files):
    shutil.copy(converted / "config.json", tmp_path)
    for number in range(1, 301):
        name = f"model-{number:05}-of-00300.safetensors"
        mx.save_safetensors(tmp_path / name, {f"t{number}": mx.array([number])}, {"format": "mlx"})
    assert sum(lazy_weights(open_checkpoint(tmp_path)).values()).item() == sum(range(301))


def test_cached_arrays_keep_no_file_open(tmp_path, few_open_files):
    arrays = Arrays(tmp_path)
    for value in (np.arange(6.0).reshape(2, 3), np.array(3), np.zeros((0, 2))):
        arrays["states"] = value
        held = [arrays["states"] for _ in range(300)]
        np.testing.assert_array_equal(held[-1], value, strict=True)


@pytest.mark.parametrize("job", ["requantize", "generate"])
def test_an_embedding_of_hundreds_of_pieces(tmp_path, few_open_files, monkeypatch, job):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    original = tiny.save_model(tmp_path / "source", tie_word_embeddings=True, **sizes)
    converted = convert(original, tmp_path / "eight", bits=8).folder
    monkeypatch.setattr("resource.setrlimit", lambda *_: None)
    monkeypatch.setattr(encode, "PIECE_ELEMENTS", sizes["hidden_size"])
    if job == "requantize":
        result = tiny.run("convert", converted, "--bits", 4, "--no-verify", "-o", tmp_path / "out")
    else:
        result = tiny.run("generate", original, "--prompt", "Hi", "--max-tokens", 1)
    assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize("caller", ["command", "program"])
def test_the_mac_stays_awake_for_as_long_as_the_job(original, tmp_path, monkeypatch, caller):
    program = tmp_path / "caffeinate"
    program.write_text("#!/bin/sh\nexec sleep 60\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    started, alive, popen, replace = [], [], subprocess.Popen, Path.replace
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    monkeypatch.setattr(Path, "replace", lambda *a: alive.append(started[0].poll() is None) or replace(*a))
    if caller == "command":
        tiny.run("convert", original, "--no-verify", "-o", tmp_path / "out")
    else:
        convert(original, tmp_path / "out")
    assert started[0].args == [str(program), "-i", "-w", str(os.getpid())]
    assert alive == [True] and started[0].poll() is not None


@pytest.mark.parametrize("job", ["generate", "train"])
def test_memory_is_wired_while_the_model_runs(converted, tmp_path, monkeypatch, job):
    limits, seen, evaluate = [7], set(), mx.eval
    monkeypatch.setattr(mx, "device_info", lambda *_: {"max_recommended_working_set_size": 10**10})
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: limits.append(size) or limits[-2])
    monkeypatch.setattr(mx, "eval", lambda *arrays: seen.add(limits[-1]) or evaluate(*arrays))
    if job == "generate":
        result = tiny.run("generate", converted, "--prompt", "Hi", "--max-tokens", 2)
    else:
        from mlx_assay.adapters.train import TrainingSettings, train_adapter

        data = tmp_path / "data.jsonl"
        data.write_text("".join(json.dumps({"text": f"Line {number}."}) + "\n" for number in range(12)))
        result = train_adapter(converted, data, tmp_path / "out", None, TrainingSettings(steps=1))
    assert limits == [7, 10**10, 7] and 10**10 in seen, result


def operations(*arrays):
    mx.export_to_dot(graph := io.StringIO(), *arrays)
    return [line for line in graph.getvalue().splitlines() if "shape=rectangle" in line]


@pytest.fixture
def waits(monkeypatch):
    """For each graph that waits for other ranks, its number of other operations. A rare one stands in."""
    found, evaluate = [], mx.eval

    def watched(*arrays):
        steps = operations(*arrays) if all(isinstance(array, mx.array) for array in arrays) else []
        if any("StopGradient" in step for step in steps):
            found.append(len(steps) - 1)
        evaluate(*arrays)

    monkeypatch.setattr(mx, "eval", watched)
    for name in ("all_sum", "all_gather"):
        monkeypatch.setattr(mx.distributed, name, mx.stop_gradient)
    monkeypatch.setattr(mx.distributed, "send", lambda array, _: mx.stop_gradient(array))
    return found


def test_an_early_rank_of_a_pipeline_waits_with_no_work_in_the_graph(converted, waits):
    model = pipeline.Pipeline(lazy_part(open_checkpoint(converted), range(1)), Ranks(0, 2))
    mx.eval(model(mx.array(tiny.IDS)).argmax(-1))
    assert waits == [0, 0, 0]


def test_so_does_a_tensor_parallel_rank_over_a_prompt(converted, waits):
    model = tensor.shard(lazy_model(open_checkpoint(converted)), ALONE)
    mx.eval(model(mx.array(tiny.IDS)).argmax(-1))
    assert waits == [0] * (2 + 2 * len(model.layers))
    waits.clear()
    mx.eval(model(mx.array([[7]])))
    assert waits[0] == 0 and len(waits) == 2
