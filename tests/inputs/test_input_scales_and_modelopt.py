"""Layouts as AutoAWQ and ModelOpt export them. The tests pack them; the makers' code is not run."""

import json

import numpy as np
import pytest
import torch

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.reference.decoders import decoding_opinions
from tests import tiny
from tests.inputs.checks import assert_refused, assert_right, edited_tensors

MODULE = "model.layers.0.mlp.down_proj"
ROWS, COLUMNS = 192, 256
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def nvfp4():
    codes = torch.randint(16, (ROWS, COLUMNS))
    scales = (1 + 9 * torch.rand(ROWS, COLUMNS // 16)).to(torch.float8_e4m3fn)
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    values = torch.cat([FP4, -FP4])[codes] * scales.float().repeat_interleave(16, 1) * 0.01
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": torch.tensor(0.01)}, values


def fp8():
    codes = torch.randn(ROWS, COLUMNS).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": torch.tensor(0.3)}, codes.float() * 0.3


def fp8_blocks():
    """The second block of rows is cut short."""
    codes, scales = torch.randn(ROWS, COLUMNS).to(torch.float8_e4m3fn), torch.rand(2, 1, 2, 1)
    spread = scales.expand(2, 128, 2, 128).reshape(256, 256)[:ROWS]
    return {"weight": codes, "weight_scale": scales}, codes.float() * spread


def int8():
    codes, scales = torch.randint(-128, 128, (ROWS, COLUMNS), dtype=torch.int8), torch.rand(ROWS)
    return {"weight": codes, "weight_scale": scales}, codes * scales[:, None]


ALGORITHMS = {"NVFP4": nvfp4, "NVFP4_AWQ": nvfp4, "FP8": fp8, "fp8_pb_wo": fp8_blocks}
ALGORITHMS |= {"W8A16": int8, "W8A8_SQ_PER_CHANNEL": int8}


def name_algorithm(source, **settings):
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_modelopts_layers(source, algorithm):
    parts, weight = ALGORITHMS[algorithm]()
    inputs = smoothed = torch.randn(5, COLUMNS)
    if "AWQ" in algorithm or "SQ" in algorithm:
        parts["pre_quant_scale"] = 0.5 + torch.rand(COLUMNS)
        smoothed = inputs * parts["pre_quant_scale"]
    with edited_tensors(source) as tensors:
        before = set(tensors)
        tensors.update({f"{MODULE}.{key}": part for key, part in parts.items()})
        for name in ("mlp.down_proj.input_scale", "self_attn.k_proj.k_scale", "self_attn.v_proj.v_bias"):
            tensors[f"model.layers.0.{name}"] = torch.tensor(1.0)
    name_algorithm(source, quant_algo=algorithm)
    checkpoint = open_checkpoint(source)
    found, expected = inputs.numpy() @ checkpoint.tensors[f"{MODULE}.weight"].read().T, smoothed @ weight.T
    np.testing.assert_allclose(found, expected, atol=1e-5 * expected.abs().max().item())
    assert set(checkpoint.tensors) == before
    assert not any(opinion.error for opinion in decoding_opinions(checkpoint))


@pytest.mark.parametrize("algorithm", ["W4A16_AWQ", "NVFP4_SVD"])
def test_its_other_algorithms_are_refused_by_name(source, tmp_path, algorithm):
    with edited_tensors(source) as tensors:
        tensors.update({f"{MODULE}.{key}": part for key, part in nvfp4()[0].items()})
    name_algorithm(source, quant_algo="MIXED_PRECISION", quantized_layers={MODULE: {"quant_algo": algorithm}})
    assert_refused(source, tmp_path, algorithm, "float model")


def awq_words(codes):
    """`[rows, outputs]` to `[rows, outputs / 8]`: a word holds its even outputs, then its odd ones."""
    nibbles = codes.reshape(len(codes), -1, 4, 2).transpose(2, 3).flatten(2)
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def test_awqs_scaled_activation_is_folded_into_the_next_layer(tmp_path):
    source, mlp = tiny.save_model(tmp_path / "source", "starcoder2", hidden_act="gelu"), "model.layers.0.mlp"
    parts, divisors = {f"{mlp}.act.scales": 0.5 + torch.rand(256)}, {"c_fc": 1}
    divisors["c_proj"] = parts[f"{mlp}.act.scales"]
    with edited_tensors(source) as tensors:
        for name, divisor in divisors.items():
            outputs, inputs = tensors[f"{mlp}.{name}.weight"].shape
            codes, zeros = torch.randint(16, (inputs, outputs)), torch.randint(6, 10, (1, outputs))
            scales = torch.full((1, outputs), 1 / 64)
            tensors[f"{mlp}.{name}.weight"] = ((codes - zeros) * scales).T / divisor
            stored = {"qweight": awq_words(codes), "qzeros": awq_words(zeros), "scales": scales}
            parts |= {f"{mlp}.{name}.{key}": part for key, part in stored.items()}
    expected = tiny.torch_logits(source)
    with edited_tensors(source) as tensors:
        tensors.update(parts)
        del tensors[f"{mlp}.c_fc.weight"], tensors[f"{mlp}.c_proj.weight"]
    tiny.edit_json(source / "config.json", quantization_config={"quant_method": "awq", "version": "gemm"})
    assert "a scale for each input" in assert_right(source, tmp_path / "out", expected)
    assert not any(opinion.error for opinion in decoding_opinions(open_checkpoint(source)))
