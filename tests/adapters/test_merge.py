import json
import re

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import dequantize_model, load_model
from safetensors.numpy import load_file, save_file

from mlx_assay.checkpoint.lora import files
from mlx_assay.checkpoint.text import read_json
from mlx_assay.convert import convert
from mlx_assay.units import format_bytes
from tests import tiny
from tests.adapters import made

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def merge(model, tmp_path, *flags):
    result = tiny.run("adapter", "merge", model, tmp_path / "lora", "-o", tmp_path / "out", "--json", *flags)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout), result.stderr


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}},
        {"use_dora": True, "modules_to_save": ["lm_head"]},
        {"vocabulary": 384, "target_modules": ["embed_tokens", "lm_head"]},
        {"init_lora_weights": "pissa", "use_dora": True, "target_modules": ["embed_tokens", "v_proj"]},
        {"target_modules": ["k_proj", "down_proj"], "feedforward_modules": ["down_proj"]},
    ],
)
def test_a_merged_folder_gives_pefts_logits_in_stock_mlx_lm(source, tmp_path, settings):
    expected = made.save_peft(tmp_path / "lora", source, **settings)
    merged, _ = merge(source, tmp_path)
    assert np.abs(tiny.stock_logits(tmp_path / "out") - expected).max() < 1e-4
    assert merged["peft_error"] < 1e-4 and merged["report"]["passed"]
    assert merged["update_kept"] == pytest.approx(1)


@pytest.mark.parametrize(
    "command",
    [
        ["adapter", "merge", "SOURCE", "lora"],
        ["convert", "SOURCE", "--adapter", "lora"],
        ["convert", "lora"],
        ["run", "recipe.toml"],
    ],
    ids=" ".join,
)
def test_a_wrong_merge_is_caught_by_peft(source, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    made.save_peft(tmp_path / "lora", source, use_rslora=True)
    (tmp_path / "recipe.toml").write_text(f'source = "{source}"\n[variants.tuned]\nadapter = "lora"\n')
    monkeypatch.setattr(files, "_rank_and_scale", lambda config, module: (4, config["lora_alpha"] / 4))
    result = tiny.run(*(source if word == "SOURCE" else word for word in command), "-o", "out")
    assert result.exit_code == 1 and "from PEFT's" in result.stderr and not (tmp_path / "out").exists()


def test_a_quantized_model_keeps_its_widths_and_its_untouched_codes(quantized, tmp_path):
    made.save_mlx_lm(tmp_path / "lora", quantized, layers=1, scale=20.0)
    merged, _ = merge(quantized, tmp_path)
    assert merged["peft_error"] < 1e-4 and merged["report"]["passed"]
    before, after = (load_file(folder / "model.safetensors") for folder in (quantized, tmp_path / "out"))
    assert all(after[name].shape == tensor.shape for name, tensor in before.items())
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed and all(".layers.1." in name for name in changed)


def test_dequantizing_gives_the_logits_of_the_adapter_on_the_quantized_model(quantized, tmp_path):
    expected = made.save_mlx_lm(tmp_path / "lora", quantized)
    merge(quantized, tmp_path, "--dequantize", "--no-verify")
    assert np.abs(tiny.stock_logits(tmp_path / "out") - expected).max() < 1e-4


def stock_weights(folder):
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return {
        name: np.array(each.astype(mx.float32), np.float64)
        for name, each in tree_flatten(dequantize_model(model).parameters())
    }


def kept_by(folder, base, adapter):
    """From stock mlx-lm's weights and PEFT's own tensors."""
    before, after = stock_weights(base), stock_weights(folder)
    parts, config = (
        load_file(adapter / "adapter_model.safetensors"),
        read_json(adapter / "adapter_config.json"),
    )
    along = whole = 0
    for key in (key for key in parts if "lora_A" in key):
        update = config["lora_alpha"] / config["r"] * parts[key.replace("lora_A", "lora_B")] @ parts[key]
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        along, whole = along + np.sum(update * (after[name] - before[name])), whole + np.sum(update**2)
    return along / whole


@pytest.fixture(scope="module")
def narrow(source, tmp_path_factory):
    widths = {"bfloat16": {}, "4 bits": {"bits": 4}, "mxfp4": {"mode": "mxfp4"}}
    return {
        name: convert(source, tmp_path_factory.mktemp("narrow"), dtype="bfloat16", **width).folder
        for name, width in widths.items()
    }


@pytest.mark.parametrize("model", ["bfloat16", "4 bits", "mxfp4"])
def test_a_small_update_is_kept_in_a_folder_that_passes_and_is_made_again(model, narrow, source, tmp_path):
    made.save_peft(tmp_path / "lora", source, lora_alpha=0.05)
    merged, messages = merge(narrow[model], tmp_path)
    out = tmp_path / "out"
    kept = kept_by(out, narrow[model], tmp_path / "lora")
    assert (
        kept > 0.9 and merged["update_kept"] == pytest.approx(kept, abs=0.01) and merged["report"]["passed"]
    )
    before, after = (mx.load(str(folder / "model.safetensors")) for folder in (narrow[model], out))
    cost = sum(each.nbytes for each in after.values()) - sum(each.nbytes for each in before.values())
    assert f"That costs {format_bytes(cost)}," in messages
    assert all(mx.array_equal(after[n], each) for n, each in before.items() if not re.search("[qv]_proj", n))
    assert mlx_lm.generate(*mlx_lm.load(out), "Hello", max_tokens=3)
    assert tiny.run("run", out, "-o", tmp_path / "again").exit_code == 0
    [again] = (tmp_path / "again").glob("*/model.safetensors")
    assert again.read_bytes() == (out / "model.safetensors").read_bytes()


def test_each_tensor_is_only_as_wide_as_its_update_needs(narrow, source, tmp_path):
    made.save_peft(tmp_path / "lora", source, lora_alpha=2, alpha_pattern={"v_proj": 0.01})
    merged, _ = merge(narrow["4 bits"], tmp_path, "--no-verify")
    stored = mx.load(str(tmp_path / "out" / "model.safetensors"))
    dtypes = [stored[f"model.layers.0.self_attn.{name}_proj.weight"].dtype for name in "qv"]
    assert dtypes == [mx.uint32, mx.float32] and merged["update_kept"] > 0.9


@pytest.mark.parametrize("named_by", ["flag", "source", "recipe", "dequantize"])
def test_every_way_of_merging_keeps_it(named_by, narrow, source, tmp_path):
    model, adapter, output = narrow["4 bits"], tmp_path / "lora", tmp_path / "out"
    made.save_peft(adapter, source, lora_alpha=0.05)
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(model))
    (recipe := tmp_path / "r.toml").write_text(f'source = "{model}"\n[variants.a]\nadapter = "{adapter}"')
    command = {
        "flag": ["convert", model, "--adapter", adapter, "--no-verify"],
        "source": ["convert", adapter, "--no-verify"],
        "recipe": ["run", recipe],
        "dequantize": ["adapter", "merge", model, adapter, "--dequantize"],
    }
    assert tiny.run(*command[named_by], "-o", output).exit_code == 0
    assert kept_by(next(output.rglob("config.json")).parent, model, adapter) > 0.9


@pytest.mark.parametrize("width", ["bits = 4", "bits = 8", 'dtype = "bfloat16"', 'rules = "self_attn=4"'])
def test_a_named_width_that_loses_the_update_fails(width, narrow, source, tmp_path):
    model, adapter = narrow["bfloat16" if "dtype" in width else "4 bits"], tmp_path / "lora"
    made.save_peft(adapter, source, lora_alpha=0.01)
    (recipe := tmp_path / "r.toml").write_text(
        f'source = "{model}"\n[variants.a]\nadapter = "{adapter}"\n{width}'
    )
    flags = ("--" + width.replace("rules", "rule").replace('"', "")).split(" = ")
    for command in (["convert", model, "--adapter", adapter, *flags], ["run", recipe]):
        result = tiny.run(*command, "-o", tmp_path / "out")
        assert result.exit_code == 1 and "adapter's update" in result.stderr
        assert not list(tmp_path.rglob("model.safetensors"))


def test_an_update_of_only_the_last_expert_is_seen(tmp_path):
    base = tiny.save_model(tmp_path / "base", "mixtral", num_local_experts=8, intermediate_size=128)
    model = convert(base, tmp_path / "mlx", bits=4).folder
    keys = ["block_sparse_moe.switch_mlp.up_proj"]
    made.save_mlx_lm(tmp_path / "lora", model, scale=0.01, keys=keys)
    parts = load_file(path := tmp_path / "lora" / "adapters.safetensors")
    for part in parts.values():
        part[:-1] = 0
    save_file(parts, path)
    merged, messages = merge(model, tmp_path, "--no-verify")
    assert merged["update_kept"] > 0.9 and "2 tensors are written wider" in messages


def test_a_peft_adapter_merges_into_mlxs_stacked_experts(tmp_path):
    base = tiny.save_model(tmp_path / "base", "mixtral", num_local_experts=4, intermediate_size=64)
    expected = made.save_peft(tmp_path / "lora", base, target_modules="all-linear")
    merged, _ = merge(convert(base, tmp_path / "mlx").folder, tmp_path)
    assert merged["peft_error"] < 1e-4
    assert np.abs(tiny.stock_logits(tmp_path / "out") - expected).max() < 1e-4


def test_generate_applies_an_adapter_as_the_merged_folder_does(source, floats, tmp_path):
    made.save_peft(tmp_path / "lora", source, lora_alpha=200, target_modules="all-linear")
    merge(floats, tmp_path, "--no-verify")
    plain, applied, merged = (
        tiny.run("generate", *model, "--prompt", "Hello", "--max-tokens", 12).stdout
        for model in ([floats], [floats, "--adapter", tmp_path / "lora"], [tmp_path / "out"])
    )
    assert plain != applied == merged


def test_new_tokens_without_their_rows_of_the_head_are_refused(source, tmp_path):
    made.save_peft(tmp_path / "lora", source, vocabulary=384, target_modules=["embed_tokens"])
    result = tiny.run("adapter", "merge", source, tmp_path / "lora", "-o", tmp_path / "out")
    assert result.exit_code == 2 and "lacks their rows of lm_head.weight" in result.stderr
