"""The tensors decide the format: bitsandbytes, stale and missing configs, and floats that lie on a grid."""

import shutil

import gguf
import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.checkpoint.quantized.grid import unpack
from mlx_assay.convert import convert
from mlx_assay.convert.write.qat import lies_on_grid, quantize_on_grid
from mlx_assay.quantize.rtn import quantize
from mlx_assay.quantize.width import Width
from mlx_assay.reference.decoders import decoding_opinions
from mlx_assay.verify import verify
from tests import tiny
from tests.adapters.made import save_peft
from tests.inputs.checks import assert_refused, assert_right, config_of, converted, edited_tensors
from tests.inputs.mutations import DOWN, MAKERS, NARROW, put_sample

BITSANDBYTES = [name for name in MAKERS if name.startswith("bnb") and not name.endswith(".json")]
Q4_0 = gguf.GGMLQuantizationType.Q4_0


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("narrow"), **NARROW)


@pytest.fixture
def source(narrow, tmp_path):
    return shutil.copytree(narrow, tmp_path / "source")


@pytest.mark.parametrize("name", BITSANDBYTES)
def test_bitsandbytes_is_decoded_to_its_own_values(source, name):
    expected = put_sample(source, name).float().numpy().reshape(-1)
    checkpoint = open_checkpoint(source)
    weight = checkpoint.tensors[f"{DOWN}.weight"]
    # Runs that start and end inside a byte and a block.
    found = np.concatenate([weight.read_flat(*run) for run in ((0, 77), (77, 1301), (1301, weight.size))])
    np.testing.assert_allclose(found, expected, rtol=3e-7, atol=0)
    assert [opinion.error for opinion in decoding_opinions(checkpoint)] == [0]


def test_eight_bits_keep_their_codes(source, tmp_path):
    put_sample(source, "bnb-int8")
    codes = mx.load(str(source / "model.safetensors"))[f"{DOWN}.weight"]
    stored = mx.load(str(convert(source, tmp_path / "out").folder / "model.safetensors"))[f"{DOWN}.weight"]
    assert np.array_equal(np.array(stored).view(np.uint8).astype(int) - 128, codes)


def test_an_adapter_merges_into_nf4(source, narrow, tmp_path):
    floats = shutil.copytree(narrow, tmp_path / "floats")
    with edited_tensors(floats) as tensors:
        tensors[f"{DOWN}.weight"] = put_sample(source, "bnb-nf4-double").float()
    expected = save_peft(tmp_path / "adapter", floats, target_modules=["down_proj"])
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(source))
    assert_right(tmp_path / "adapter", tmp_path / "out", expected)
    assert verify(tmp_path / "out").passed


@pytest.mark.parametrize("declared", [None, "awq", "bitsandbytes"])
@pytest.mark.parametrize(
    "name", ["gptq-4", "gptq-4-act-order", "awq-4", "w4a16_asym", "fp8", "bnb-fp4", "bnb-int8"]
)
def test_a_missing_or_wrong_config_changes_nothing(source, name, declared):
    put_sample(source, name)
    expected = open_checkpoint(source).tensors[f"{DOWN}.weight"].read()
    tiny.edit_json(source / "config.json", quantization_config=declared and {"quant_method": declared})
    assert np.array_equal(open_checkpoint(source).tensors[f"{DOWN}.weight"].read(), expected)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "stale",
    [
        {"quantization_config": {"load_in_4bit": True}},
        {"quantization_config": {"quant_method": "hqq"}},
        {"quantization": {"bits": 4, "group_size": 64}},
    ],
)
def test_floats_under_a_stale_config(tmp_path, family, stale):
    source = tiny.save_model(tmp_path / "source", family, **NARROW)
    expected = tiny.torch_logits(source)
    tiny.edit_json(source / "config.json", **stale)
    assert "the tensors are floats" in assert_right(source, tmp_path / "out", expected)
    assert not stale.keys() & config_of(tmp_path / "out").keys()


def test_floats_that_are_rounded_as_they_run_are_refused(source, tmp_path):
    tiny.edit_json(source / "config.json", quantization_config={"quant_method": "bitnet"})
    assert_refused(source, tmp_path, "bitnet")


def test_an_mlx_folder_that_lost_its_widths(originals, tmp_path):
    folder = convert(originals / "whole", tmp_path / "source", bits=4, group_size=32).folder
    expected = tiny.stock_logits(folder)
    tiny.edit_json(folder / "config.json", drop=["quantization", "quantization_config"])
    assert_right(folder, tmp_path / "out", expected)


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bfloat16), ("mixtral", torch.float32)])
def test_a_q4_0_grid_keeps_its_codes(tmp_path, family, dtype):
    source, blocks = tiny.save_model(tmp_path / "source", family, dtype=dtype), {}
    with edited_tensors(source) as tensors:
        for name in [name for name in tensors if "_proj" in name or ".experts." in name]:
            blocks[name] = gguf.quantize(tensors[name].float().numpy(), Q4_0)
            tensors[name] = torch.tensor(gguf.dequantize(blocks[name], Q4_0)).to(dtype)
    assert "They keep it" in converted(source, tmp_path / "out", "--bits", 4)
    stored = mx.load(str(tmp_path / "out/model.safetensors"))
    for name in blocks.keys() & stored.keys():
        block = blocks[name].reshape(-1, 18)
        codes = unpack(np.array(stored[name]).view(np.uint8).reshape(-1, 16), 4)
        assert np.array_equal(codes, np.concatenate([block[:, 2:] & 15, block[:, 2:] >> 4], axis=1))
        scales, biases = (stored[name.replace("weight", part)].flatten() for part in ("scales", "biases"))
        assert mx.array_equal(
            scales, mx.array(block[:, :2].copy().view(np.float16)).flatten().astype(scales.dtype)
        )
        assert mx.array_equal(biases, -8 * scales)
    assert "round away" in converted(source, tmp_path / "wide", "--bits", 4, "--group-size", 64)
    if family == "llama":
        assert verify(tmp_path / "out").passed


@pytest.mark.parametrize(
    ("lowest", "highest", "offset", "width"),
    [
        (-7, 7, 0, Width(4, 128)),
        (-8, 5, 0, Width(4, 32)),
        (-8, 7, 0, Width(6, 32)),
        (0, 15, -0.37, Width(4, 64)),
        (-1, 1, 0, Width(2, 64)),
        (-4, 3, 0, Width(3, 32)),
    ],
)
def test_other_grids_are_kept_where_the_width_holds_them(lowest, highest, offset, width):
    random = np.random.default_rng(0)
    scales = random.uniform(0.01, 0.05, (64, 1))
    rows = (random.integers(lowest, highest + 1, (64, 256)) * scales + offset).astype(np.float32)
    assert lies_on_grid(rows, width)
    kept = mx.dequantize(*map(mx.array, quantize_on_grid(rows, width)), width.group_size, width.bits)
    np.testing.assert_allclose(kept, rows, atol=2e-7)


def test_floats_on_no_grid_are_rounded_plainly():
    rows, width = np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32), Width(8, 32)
    assert not lies_on_grid(rows, width)
    assert all(map(np.array_equal, quantize_on_grid(rows, width), quantize(rows, width)))
