"""Sources that are quantized already. data/makers.npz holds a weight as each format's own code packed it."""

import shutil

import mlx.core as mx
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from mlx_lm.convert import convert as stock_convert
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from mlx_assay.convert.write import encode
from tests import tiny
from tests.inputs.checks import assert_refused, assert_right, config_of, converted, edited_tensors
from tests.inputs.mutations import DOWN, NARROW, put_sample
from tests.models.every_family import save_family

REPACKED = {
    **{"gptq-2": (2, 64), "gptq-3": (3, 32), "gptq-4": (4, 64), "gptq-8": (8, 128), "awq-4": (4, 64)},
    **{"w4a16": (4, 64), "w4a16_asym": (4, 64), "w3a16": (3, 64), "w8a16": (8, 64), "w8a8": (8, 128)},
    **{"mxfp4a16": (4, 32), "mxfp8a16": (8, 32)},
}
DEQUANTIZED = ["gptq-4-act-order", "fp8", "fp8_dynamic", "fp8_block", "nvfp4a16"]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that pieces start in the middle of words, blocks and experts."""
    monkeypatch.setattr(encode, "PIECE_ELEMENTS", 1500)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("narrow"), **NARROW)


@pytest.fixture
def made(narrow, tmp_path):
    def with_sample(name):
        source = shutil.copytree(narrow, tmp_path / "source")
        return source, put_sample(source, name)

    return with_sample


def stored(folder):
    return mx.load(str(folder / "model.safetensors"))


def width_of(folder, module):
    quantization = config_of(folder)["quantization"]
    width = quantization.get(module, quantization)
    return {"bits": width["bits"], "group_size": width["group_size"], "mode": width.get("mode", "affine")}


def floats(folder, module):
    parts = [
        part
        for key in ("weight", "scales", "biases")
        if (part := stored(folder).get(f"{module}.{key}")) is not None
    ]
    parts = [part if part.dtype in (mx.uint8, mx.uint32) else part.astype(mx.float32) for part in parts]
    return np.array(mx.dequantize(*parts, **width_of(folder, module), dtype=mx.float32))


@pytest.mark.parametrize("name", [*REPACKED, *DEQUANTIZED])
def test_dequantizing_gives_the_makers_weights(made, tmp_path, name):
    source, expected = made(name)
    notes = converted(source, tmp_path / "out", *(["--dequantize"] if name in REPACKED else []))
    assert ("are dequantized" in notes) == (name in DEQUANTIZED)
    assert not any("quantization" in key for key in config_of(tmp_path / "out"))
    ours = safetensors.torch.load_file(tmp_path / "out/model.safetensors")[f"{DOWN}.weight"]
    assert torch.equal(ours.to(expected.dtype), expected)


@pytest.mark.parametrize("name", REPACKED)
def test_a_grid_that_fits_keeps_its_codes(made, tmp_path, name):
    source, expected = made(name)
    assert "no second rounding" in converted(source, tmp_path / "out")
    width = width_of(tmp_path / "out", DOWN)
    assert (width["bits"], width["group_size"]) == REPACKED[name]
    # The maker rounds its product to 16 bits, and we the bias. Either is far less than one code's step.
    rounding = torch.finfo(expected.dtype).eps * expected.abs().max().item()
    np.testing.assert_allclose(floats(tmp_path / "out", DOWN), expected.float(), rtol=0, atol=rounding)
    assert np.isfinite(tiny.stock_logits(tmp_path / "out")).all()


def test_gptqs_words_are_copied(made, tmp_path):
    source, _ = made("gptq-4")
    converted(source, tmp_path / "out", "--bits", 4)
    ours, theirs = stored(tmp_path / "out"), stored(source)
    assert mx.array_equal(ours[f"{DOWN}.weight"].view(mx.int32), theirs[f"{DOWN}.qweight"].T)
    assert mx.array_equal(ours[f"{DOWN}.scales"], theirs[f"{DOWN}.scales"].T)
    assert "model.layers.1.mlp.down_proj.scales" in ours


def test_smaller_groups_need_no_rounding_and_other_bits_do(made, tmp_path):
    source, _ = made("awq-4")
    converted(source, tmp_path / "same")
    assert "no second" in converted(source, tmp_path / "smaller", "--bits", 4, "--group-size", 32)
    assert width_of(tmp_path / "smaller", DOWN)["group_size"] == 32
    np.testing.assert_array_equal(floats(tmp_path / "smaller", DOWN), floats(tmp_path / "same", DOWN))
    assert "errors add up" in converted(source, tmp_path / "fewer", "--bits", 3)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("gptq-4-act-order", {"desc_act": False}, "desc_act"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "marlin"),
        ("awq-4", {"version": "GEMV"}, "gemv"),
        ("w4a16", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_settings_that_cannot_be_followed(made, tmp_path, name, change, words):
    source, _ = made(name)
    tiny.edit_json(
        source / "config.json", quantization_config=config_of(source)["quantization_config"] | change
    )
    assert_refused(source, tmp_path, words)


def test_a_scale_that_is_not_finite(made, tmp_path):
    source, _ = made("gptq-4")
    with edited_tensors(source) as tensors:
        tensors[f"{DOWN}.scales"][1, 20] = torch.nan
    assert_refused(source, tmp_path, DOWN, "NaN")


def test_deepseeks_fp8_blocks_as_transformers_reads_them(source, tmp_path):
    with edited_tensors(source) as tensors:
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            blocks = tensors[name].reshape(-1, 32, tensors[name].shape[1] // 64, 64)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (blocks / scales).reshape(tensors[name].shape).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0]
    settings = {"quant_method": "fp8", "weight_block_size": [32, 64], "activation_scheme": "dynamic"}
    tiny.edit_json(source / "config.json", quantization_config=settings | {"dequantize": True})
    assert_right(source, tmp_path / "out")


def test_gptq_experts_are_stacked_with_their_codes(tmp_path):
    source, plain = (
        tiny.save_model(tmp_path / name, "mixtral", num_local_experts=4) for name in ("source", "plain")
    )
    with edited_tensors(source) as tensors, edited_tensors(plain) as expected:
        for module in [name.removesuffix(".weight") for name in tensors if ".experts." in name]:
            weight = tensors.pop(f"{module}.weight")
            # A power of two, so that float16 rounds no product.
            codes = (weight * 32 + 8).round().clamp(0, 15).int()
            expected[f"{module}.weight"] = (codes - 8) / 32
            words = (codes.reshape(len(codes), -1, 8) << torch.arange(0, 32, 4)).sum(-1)
            groups = weight.shape[1] // 64
            tensors[f"{module}.qweight"] = words.int().T
            tensors[f"{module}.qzeros"] = torch.full((groups, len(codes) // 8), 0x77777777, dtype=torch.int32)
            tensors[f"{module}.scales"] = torch.full((groups, len(codes)), 1 / 32, dtype=torch.float16)
    (source / "quantize_config.json").write_text('{"bits": 4, "group_size": 64}')
    assert "kept for 6 of" in assert_right(
        source, tmp_path / "out", tiny.torch_logits(plain), "--dtype", "float32"
    )


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path):
    source, plain = tmp_path / "source", tmp_path / "plain"
    save_family(source, "gpt_oss", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    shutil.copytree(source, plain)
    with edited_tensors(source) as tensors, edited_tensors(plain) as expected:
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    tiny.edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert "kept for 12 of" in assert_right(source, tmp_path / "out", tiny.torch_logits(plain))
    assert_right(source, tmp_path / "floats", tiny.torch_logits(plain), "--dequantize")


@pytest.fixture(scope="module")
def mlx_folder(tmp_path_factory):
    """With 4 and 6 bits mixed, as mlx_lm.convert writes it."""
    root = tmp_path_factory.mktemp("mlx")
    tiny.edit_json(tiny.save_model(root / "source") / "config.json", rope_theta=10000.0)
    stock_convert(
        str(root / "source"),
        str(root / "out"),
        quantize=True,
        q_bits=4,
        q_group_size=64,
        quant_predicate="mixed_4_6",
    )
    return root / "out"


def test_an_mlx_folder_keeps_its_tensors_unless_asked(mlx_folder, tmp_path):
    converted(mlx_folder, tmp_path / "out")
    ours, theirs = stored(tmp_path / "out"), stored(mlx_folder)
    assert ours.keys() == theirs.keys()
    assert all(mx.array_equal(ours[name], theirs[name]) for name in ours)
    assert_right(mlx_folder, tmp_path / "floats", tiny.stock_logits(mlx_folder), "--dequantize")


def test_an_mlx_folder_takes_a_new_width_with_a_warning(mlx_folder, tmp_path):
    assert "errors add up" in converted(mlx_folder, tmp_path / "out", "--bits", 8)
    assert width_of(tmp_path / "out", DOWN)["bits"] == 8
    assert np.abs(floats(tmp_path / "out", DOWN) - floats(mlx_folder, DOWN)).max() < 0.003


@pytest.mark.parametrize("mode", ["mxfp4", "mxfp8", "nvfp4"])
def test_mlxs_float_modes_as_sources(source, tmp_path, mode):
    converted(source, tmp_path / "first", "--mode", mode)
    for name, flags in (("again", ()), ("floats", ("--dequantize",))):
        assert_right(tmp_path / "first", tmp_path / name, tiny.stock_logits(tmp_path / "first"), *flags)


def test_an_adapter_on_a_quantized_source_rounds_only_what_it_changes(mlx_folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(mlx_folder.with_name("source"))
    peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    ).save_pretrained(tmp_path / "adapter")
    assert "in 2 of its weights" in converted(mlx_folder, tmp_path / "out", "--adapter", tmp_path / "adapter")
    ours, theirs = stored(tmp_path / "out"), stored(mlx_folder)
    assert {name.split(".")[-2] for name in theirs if not mx.array_equal(ours[name], theirs[name])} == {
        "down_proj"
    }
    assert width_of(tmp_path / "out", DOWN) == width_of(mlx_folder, DOWN)
