"""A prompt cache names its model as mlx-lm needs, and by no absolute path."""

import sys
from importlib import import_module

import pytest
from mlx_lm.models import cache as stock

from tests.tiny import run, save_model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("grace-hopper") / "models" / "llama")


@pytest.mark.parametrize(
    ("above", "typed", "stored"),
    [(1, "./models/llama", "./models/llama"), (1, None, "models/llama"), (None, None, "llama")],
)
def test_stock_mlx_lm_finds_the_model(llama, tmp_path, monkeypatch, capsys, above, typed, stored):
    monkeypatch.chdir(llama.parents[above] if above else tmp_path)
    file = tmp_path / "prompt.safetensors"
    assert run("kv", "save", typed or llama, "--prompt", "Fog came in.", "-o", file).exit_code == 0
    assert b"grace-hopper" not in file.read_bytes()
    monkeypatch.chdir(llama.parents[above or 0])
    flags = ["--model", stored, "--prompt-cache-file", str(file), "--prompt", "Why?", "--max-tokens", "2"]
    monkeypatch.setattr(sys, "argv", ["generate", *flags])
    import_module("mlx_lm.generate").main()
    assert "Generation: " in capsys.readouterr().out


def test_converting_drops_the_path_and_still_tells_the_model(llama, tmp_path):
    theirs, ours = tmp_path / "theirs.safetensors", tmp_path / "ours.safetensors"
    run("kv", "save", llama, "--prompt", "Fog came in.", "-o", ours)
    stock.save_prompt_cache(str(theirs), stock.load_prompt_cache(ours), {"model": str(llama)})
    assert run("kv", "convert", theirs, "-o", ours, "--layout", "swift").exit_code == 0
    assert b"grace-hopper" not in ours.read_bytes()
    resume = ("--prompt-cache", ours, "--prompt", "Why?", "--max-tokens", 1)
    assert run("generate", llama, *resume).exit_code == 0
    assert "other weights" in run("generate", save_model(tmp_path / "llama", seed=1), *resume).stderr
