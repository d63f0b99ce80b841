import shlex
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests import tiny
from tests.adapters import made

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def saved_together(tmp_path, *, merged, dtype=torch.float32, **settings):
    """Returns the base, the folder with weights and adapter, and the logits with the adapter applied once."""
    base, tuned = tiny.save_model(tmp_path / "base", dtype=dtype), tmp_path / "my tuned"
    expected = made.save_peft(tuned, base, **settings)
    shutil.copytree(base, tuned, dirs_exist_ok=True)
    if merged:
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
        peft.PeftModel.from_pretrained(model, tuned).merge_and_unload().save_pretrained(tuned)
    return base, tuned, expected


def error_of(folder, expected):
    return np.abs(tiny.stock_logits(folder) - expected).max()


@pytest.mark.parametrize("merged", [True, False])
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"dtype": torch.bfloat16}])
def test_the_base_tells_whether_the_weights_hold_the_adapter(tmp_path, merged, settings):
    base, tuned, expected = saved_together(tmp_path, merged=merged, **settings)
    result = tiny.run("convert", tuned, "-o", tmp_path / "out", "--no-verify")
    assert ("hold its adapter already" in result.stderr) == merged
    assert error_of(tmp_path / "out", expected) < 0.05 * np.abs(tiny.torch_logits(base) - expected).max()


def test_merging_a_folder_with_its_own_adapter_adds_nothing_twice(tmp_path):
    _, tuned, expected = saved_together(tmp_path, merged=True)
    assert tiny.run("adapter", "merge", tuned, tuned, "-o", tmp_path / "out").exit_code == 0
    assert error_of(tmp_path / "out", expected) < 1e-4


@pytest.mark.parametrize("merged", [True, False])
def test_without_the_base_it_asks_and_each_answer_works(tmp_path, merged):
    base, tuned, expected = saved_together(tmp_path, merged=merged)
    shutil.rmtree(base)
    asked = tiny.run("convert", tuned, "-o", tmp_path / "out")
    assert asked.exit_code == 2 and not (tmp_path / "out").exists()
    as_they_are, added = (line.partition("mlx-assay ")[2] for line in asked.stderr.splitlines()[-2:])
    assert tiny.run(*shlex.split(as_they_are if merged else added), "-o", tmp_path / "out").exit_code == 0
    assert error_of(tmp_path / "out", expected) < 1e-4
    assert tiny.run("run", tmp_path / "out", "-o", tmp_path / "again").exit_code == 0


def test_weights_cannot_tell_by_themselves_whether_they_hold_ia3(tmp_path):
    _, tuned, _ = saved_together(tmp_path, merged=True, target_modules=["v_proj"], feedforward_modules=[])
    # Gains below 1 point away from the weights, as if those lacked them.
    gains = load_file(tuned / "adapter_model.safetensors")
    save_file({name: 0.5 * gain for name, gain in gains.items()}, tuned / "adapter_model.safetensors")
    tiny.edit_json(tuned / "adapter_config.json", base_model_name_or_path=str(tuned))
    result = tiny.run("convert", tuned, "-o", tmp_path / "out", "--no-verify")
    assert result.exit_code == 2 and "--adapter none" in result.stderr


@pytest.mark.parametrize("named", ["another model", "the folder itself"])
def test_a_base_that_cannot_tell_is_not_trusted(tmp_path, named):
    base, tuned, _ = saved_together(tmp_path, merged=True, lora_alpha=40)
    other = tuned if named == "the folder itself" else tiny.save_model(base, seed=5)
    tiny.edit_json(tuned / "adapter_config.json", base_model_name_or_path=str(other))
    result = tiny.run("convert", tuned, "-o", tmp_path / "out", "--no-verify")
    assert result.exit_code == 2 and "--adapter none" in result.stderr
