import json

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mlx_assay.adapters.mlx_layout import apply_adapter
from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.models import load_model
from tests import tiny
from tests.adapters import made

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIED = {"tie_word_embeddings": True}


def applied_logits(adapter, folder):
    model = load_model(folder)
    apply_adapter(model, adapter)
    return np.array(model(mx.array(tiny.IDS)))


def base_pair(tmp_path, model_type, sizes):
    base = tiny.save_model(tmp_path / "base", model_type, **sizes)
    return base, convert(base, tmp_path / "mlx").folder


@pytest.mark.parametrize(
    ("model_type", "sizes", "settings"),
    [
        ("llama", {}, {"use_rslora": True, "target_modules": "all-linear"}),
        ("llama", {}, {"rank_pattern": {"1.self_attn.q_proj": 9}, "alpha_pattern": {"v_proj": 3}}),
        ("llama", {}, {"target_modules": ["embed_tokens", "lm_head", "layers.0.mlp.up_proj"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {}, {"use_dora": True, "layers_to_transform": [0]}),
        ("phi3", {}, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
        ("gpt2", {"n_ctx": 2048}, {"target_modules": ["c_attn", "c_proj"]}),
    ],
)
def test_a_peft_adapter_goes_to_mlx_lm_and_back(tmp_path, model_type, sizes, settings):
    base, folder = base_pair(tmp_path, model_type, sizes)
    expected = made.save_peft(tmp_path / "peft", base, **settings)
    there = tiny.run("adapter", "convert", tmp_path / "peft", "-o", tmp_path / "there", "--json")
    assert json.loads(there.stdout)["layout"] == "mlx-lm"
    assert np.abs(made.mlx_lm_logits(tmp_path / "there", folder) - expected).max() < 1e-4
    assert np.abs(applied_logits(tmp_path / "peft", folder) - expected).max() < 1e-4
    assert tiny.run("adapter", "convert", tmp_path / "there", "-o", tmp_path / "back").exit_code == 0
    assert np.abs(made.peft_logits(tmp_path / "back", base) - expected).max() < 1e-4


def test_pissa_becomes_plain_lora_given_the_float_weights(source, floats, quantized, tmp_path):
    expected = made.save_peft(tmp_path / "peft", source, init_lora_weights="pissa")
    assert tiny.run("adapter", "convert", tmp_path / "peft", "-o", tmp_path / "there").exit_code == 0
    assert np.abs(made.mlx_lm_logits(tmp_path / "there", floats) - expected).max() < 1e-4
    rounded = tiny.run("adapter", "convert", tmp_path / "peft", "--base", quantized, "-o", tmp_path / "no")
    assert rounded.exit_code == 2 and "Give the float model" in rounded.stderr
    with pytest.raises(InputError, match="adapter convert"):
        applied_logits(tmp_path / "peft", floats)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["v_proj"], "feedforward_modules": []},
        {"target_modules": ["embed_tokens"], "use_dora": True},
    ],
)
def test_what_only_a_merge_can_hold_is_not_applied_in_part(source, floats, tmp_path, settings):
    made.save_peft(tmp_path, source, **settings)
    with pytest.raises(InputError, match="adapter merge"):
        applied_logits(tmp_path, floats)


def test_an_update_of_fused_experts_goes_to_mlx_lm(tmp_path):
    base, folder = base_pair(tmp_path, "mixtral", {"num_local_experts": 4})
    expected = made.save_peft(tmp_path / "peft", base, target_modules="all-linear")
    assert tiny.run("adapter", "convert", tmp_path / "peft", "-o", tmp_path / "there").exit_code == 0
    assert np.abs(made.mlx_lm_logits(tmp_path / "there", folder) - expected).max() < 1e-4
    back = tiny.run("adapter", "convert", tmp_path / "there", "-o", tmp_path / "back")
    assert back.exit_code == 2 and "adapter merge" in back.stderr


def test_an_mlx_lm_adapter_names_the_pytorch_source_for_peft(source, floats, tmp_path):
    expected = made.save_mlx_lm(tmp_path / "made", floats, layers=1)
    tiny.run("adapter", "convert", tmp_path / "made", "-o", tmp_path / "peft", "--to", "PEFT")
    config = json.loads((tmp_path / "peft" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(source)
    assert np.abs(made.peft_logits(tmp_path / "peft", source) - expected).max() < 1e-4


def test_an_adapter_applies_to_quantized_layers_as_in_mlx_lm(source, quantized, tmp_path):
    expected = made.save_mlx_lm(tmp_path / "made", quantized)
    assert np.abs(applied_logits(tmp_path / "made", quantized) - expected).max() < 1e-4
    # PEFT stores a float copy of the head, which must be recognised in the quantized one.
    made.save_peft(tmp_path / "peft", source, target_modules=["lm_head"])
    assert np.abs(applied_logits(tmp_path / "peft", quantized) - tiny.stock_logits(quantized)).max() > 0.01


@pytest.mark.parametrize(
    ("sizes", "settings", "message"),
    [
        ({}, {"modules_to_save": ["lm_head"]}, "replaces lm_head.weight"),
        ({}, {"vocabulary": 384, "target_modules": ["lm_head"]}, "trained on another"),
        (TIED, {"target_modules": ["embed_tokens"]}, "tied embedding and head"),
    ],
)
def test_what_mlx_lm_cannot_express_is_refused(tmp_path, sizes, settings, message):
    made.save_peft(tmp_path / "peft", tiny.save_model(tmp_path / "base", **sizes), **settings)
    result = tiny.run("adapter", "convert", tmp_path / "peft", "-o", tmp_path / "out")
    assert result.exit_code == 2 and message in result.stderr and "adapter merge" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "peft"]


def test_one_changed_row_of_a_stored_embedding_is_not_dropped(source, tmp_path):
    made.save_peft(tmp_path / "peft", source, target_modules=["embed_tokens"])
    weights = load_file(tmp_path / "peft" / "adapter_model.safetensors")
    weights["base_model.model.model.embed_tokens.base_layer.weight"][7] *= 1.1
    save_file(weights, tmp_path / "peft" / "adapter_model.safetensors")
    result = tiny.run("adapter", "convert", tmp_path / "peft", "-o", tmp_path / "out")
    assert result.exit_code == 2 and "trained on another model.embed_tokens.weight" in result.stderr


def test_a_base_that_is_gone_can_be_given(source, tmp_path):
    made.save_peft(tmp_path / "peft", source)
    tiny.edit_json(tmp_path / "peft" / "adapter_config.json", base_model_name_or_path="/gone/base")
    arguments = ("adapter", "convert", tmp_path / "peft", "-o", tmp_path / "out")
    assert "--base" in tiny.run(*arguments).stderr
    assert tiny.run(*arguments, "--base", source).exit_code == 0
