import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from mlx_assay.checkpoint.lora import files
from mlx_assay.convert import convert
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
    ],
)
def test_a_merged_folder_gives_pefts_logits_in_stock_mlx_lm(source, tmp_path, settings):
    expected = made.save_peft(tmp_path / "lora", source, **settings)
    merged, _ = merge(source, tmp_path)
    assert np.abs(tiny.stock_logits(tmp_path / "out") - expected).max() < 1e-4
    assert merged["peft_error"] < 1e-4 and merged["report"]["passed"]
    assert merged["update_kept"] == pytest.approx(1)


def test_a_wrong_merge_is_caught_by_peft(source, tmp_path, monkeypatch):
    made.save_peft(tmp_path / "lora", source, use_rslora=True)
    monkeypatch.setattr(files, "_rank_and_scale", lambda config, module: (4, config["lora_alpha"] / 4))
    result = tiny.run("adapter", "merge", source, tmp_path / "lora", "-o", tmp_path / "out")
    assert result.exit_code == 1 and "from PEFT's" in result.stderr and not (tmp_path / "out").exists()


def test_a_quantized_model_keeps_its_widths_and_its_untouched_codes(quantized, tmp_path):
    made.save_mlx_lm(tmp_path / "lora", quantized, layers=1)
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


def test_an_update_that_rounding_takes_away_gets_a_warning(quantized, tmp_path):
    made.save_mlx_lm(tmp_path / "lora", quantized, scale=0.1)
    merged, messages = merge(quantized, tmp_path, "--no-verify")
    assert merged["update_kept"] < 0.5 and "--dequantize" in messages


@pytest.mark.parametrize("named_by", ["flag", "source", "recipe"])
def test_every_way_of_merging_gives_that_warning(named_by, source, quantized, tmp_path):
    def messages(strength):
        adapter, output = tmp_path / f"lora-{strength}", tmp_path / f"out-{strength}"
        made.save_peft(adapter, source, lora_alpha=strength)
        settings = json.loads((config := adapter / "adapter_config.json").read_text())
        config.write_text(json.dumps(settings | {"base_model_name_or_path": str(quantized)}))
        (recipe := tmp_path / "r.toml").write_text(
            f'source = "{quantized}"\n[variants.a]\nadapter = "{adapter}"'
        )
        command = {
            "flag": ["convert", quantized, "--adapter", adapter, "--no-verify"],
            "source": ["convert", adapter, "--no-verify"],
            "recipe": ["run", recipe],
        }
        return tiny.run(*command[named_by], "-o", output).stderr

    assert "rounding drowns the adapter" in messages(0.01)
    assert "Warning: rounding" not in messages(64)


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
