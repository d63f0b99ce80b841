"""A share of benchmarks.parity.every_family: the common families, and those that we mend."""

import json

import pytest
import torch

from tests import tiny
from tests.inputs.checks import assert_refused, assert_right, converted
from tests.models.every_family import as_transformers_4, save_family

COMMON = "deepseek_v3 gemma4_text glm4_moe granitemoe llama mixtral olmo3 phi3 qwen2 qwen3 qwen3_moe smollm3"
MENDED = (
    "apertus bailing_hybrid cohere2 deepseek_v2 exaone4 falcon_h1 glm_moe_dsa gpt2 granitemoehybrid "
    "kimi_linear lfm2 longcat_flash mamba2 mimo_v2_flash minimax_m2 ministral3 olmo_hybrid qwen3_5_moe_text"
)
ROPES = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
]


@torch.no_grad()
def saved(folder, family, **overrides):
    return save_family(folder, family, **overrides)(torch.tensor(tiny.IDS), use_cache=False).logits.numpy()


def assert_right_from_both_versions(tmp_path, family, **overrides):
    source = tmp_path / "source"
    expected = saved(source, family, **overrides)
    assert assert_right(source, tmp_path / "from 5", expected) == ""
    config = source / "config.json"
    config.write_text(json.dumps(as_transformers_4(json.loads(config.read_text()))))
    assert_right(source, tmp_path / "from 4", expected)


@pytest.mark.parametrize("family", [*COMMON.split(), *MENDED.split()])
def test_float32_logits_are_pytorchs(tmp_path, family):
    assert_right_from_both_versions(tmp_path, family)


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_scaled_rope_reaches_stock_mlx_lm(tmp_path, family, rope):
    assert_right_from_both_versions(tmp_path, family, rope_parameters=rope | {"rope_theta": 500.0})


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe"])
def test_experts_as_transformers_5_holds_them_in_memory(tmp_path, family):
    save_family(tmp_path / "source", family).save_pretrained(tmp_path / "source", save_original_format=False)
    assert_right(tmp_path / "source", tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "overrides", "words"),
    [
        ("gemma2", {}, "sliding window past 16"),
        ("glm4", {"rope_parameters": ROPES[1] | {"partial_rotary_factor": 0.5}}, "yarn RoPE scaling"),
        ("starcoder2", {}, "GELU"),
        ("ernie4_5_moe", {"moe_layer_interval": 2}, "drops the router's e_score_correction_bias"),
        ("qwen3_moe", {"rope_parameters": ROPES[1], "mlp_only_layers": [0]}, "yarn RoPE scaling"),
        ("gpt_oss", {}, "the ends of YaRN's ramp"),
        ("qwen2", {"hidden_act": "relu"}, "in place of this model's relu"),
    ],
)
def test_where_stock_mlx_lm_differs_the_conversion_says_why(tmp_path, family, overrides, words):
    expected = saved(tmp_path / "source", family, **overrides)
    assert words in converted(tmp_path / "source", tmp_path / "out")
    assert abs(tiny.stock_logits(tmp_path / "out") - expected).max() > 2e-4


@pytest.mark.parametrize("family", ["bitnet", "llama4_text", "minimax", "olmo"])
def test_a_namesake_with_another_architecture_is_refused(tmp_path, family):
    save_family(tmp_path / "source", family)
    assert_refused(tmp_path / "source", tmp_path, f"mlx-lm's {family}")
