"""mlx_lm.convert is the oracle: its flags must give its tensors."""

import sys
from importlib import import_module

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny


def tensors(folder):
    return {
        name: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes())
        for file in folder.glob("model*.safetensors")
        for name, tensor in load_file(file).items()
    }


@pytest.fixture
def both(tmp_path, monkeypatch):
    def convert(source, flags):
        arguments = ["--hf-path", str(source), *flags.split(), "--mlx-path"]
        monkeypatch.setattr(sys, "argv", ["mlx_lm.convert", *arguments, str(tmp_path / "theirs")])
        import_module("mlx_lm.convert").main()
        result = tiny.run("convert", *arguments, tmp_path / "ours", "--no-verify")
        assert result.exit_code == 0, result.output
        return tensors(tmp_path / "ours"), tensors(tmp_path / "theirs")

    return convert


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--dtype float16",
        "--dtype float32 -q",
        "--dtype float16 --quantize",
        "-q --trust-remote-code",
        *(f"-q --q-bits {bits}" for bits in (2, 3, 5, 6, 8)),
        "-q --q-group-size 32",
        "-q --q-group-size 128 --q-bits 3",
        *(f"-q --q-mode {mode}" for mode in ("mxfp4", "mxfp8", "nvfp4")),
    ],
)
def test_flags_give_the_same_tensors(llama, both, flags):
    ours, theirs = both(llama, flags)
    assert ours == theirs


@pytest.mark.parametrize("preset", ["mixed_2_6", "mixed_3_4", "mixed_3_6", "mixed_4_6"])
def test_presets_give_the_same_tensors(tmp_path, both, preset):
    source = tiny.save_model(tmp_path / "deep", num_hidden_layers=9, hidden_size=64, intermediate_size=64)
    ours, theirs = both(source, f"-q --quant-predicate {preset}")
    assert ours == theirs


def test_dequantize_gives_the_same_tensors(llama, tmp_path, both):
    tiny.run("convert", llama, "--bits", 4, "-o", tmp_path / "quantized", "--no-verify")
    ours, theirs = both(tmp_path / "quantized", "-d")
    assert ours == theirs


def test_stacked_experts_are_the_same_and_only_routers_differ(mixtral, both):
    ours, theirs = both(mixtral, "-q")
    differing = {name.rpartition(".")[0] for name in theirs if ours.get(name) != theirs[name]}
    assert differing == {f"model.layers.{layer}.block_sparse_moe.gate" for layer in (0, 1)}
    assert ours["model.layers.0.block_sparse_moe.gate.weight"][0] == torch.bfloat16
