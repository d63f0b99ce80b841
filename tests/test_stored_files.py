"""What a release stored still opens whole.

The files in `stored/` were written by a release, from tiny random models. Add to them, and change none.
The readers that are imported here are not public, and may move.
"""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load as stock_load

from mlx_assay.adapters.mlx_layout import apply_adapter
from mlx_assay.adapters.train import read_history
from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.checkpoint.source import FolderSource
from mlx_assay.convert import convert
from mlx_assay.convert.options import Options
from mlx_assay.convert.record import read_record
from mlx_assay.convert.split import split
from mlx_assay.errors import InputError
from mlx_assay.models import load_model
from mlx_assay.models.cpu_layers import expand_to_float32
from mlx_assay.publish import publish
from mlx_assay.quantize.kv import setting_for
from mlx_assay.quantize.kv.profile.api import read_profile
from mlx_assay.recipe.reading import read_recipe
from mlx_assay.verify import read_report, verify
from mlx_assay.verify.report.schema import file_hashes
from tests import tiny

STORED = Path(__file__).with_name("stored")
FIRST = STORED / "format-1"
FOLDER = FIRST / "folder"
SAVED_PROMPT = "The ferry leaves at seven, unless fog closes the harbour. " * 2


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def logits(model):
    return np.array(expand_to_float32(model)(mx.array(tiny.IDS)))


def test_a_stored_folder_runs():
    assert np.abs(logits(load_model(FOLDER)) - tiny.stock_logits(FOLDER)).max() < 1e-4
    assert read_record(FOLDER).matches(FOLDER)


def test_a_stored_folder_whose_source_is_gone_is_published_only_as_not_verified(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "folder")
    with pytest.raises(InputError, match=r"(?s)no longer there.*--source.*--override-gate"):
        publish(folder, "you/tiny", dry_run=True)
    assert (folder / "parity.json").read_bytes() == (FOLDER / "parity.json").read_bytes()
    published = publish(folder, "you/tiny", dry_run=True, override_gate=True)
    assert {"sensitivity.json", "kv-profile.json"} < published.files.keys()
    assert "Not verified" in published.card and "not confirmed on other text" in published.card


@pytest.mark.parametrize(("max_kl", "limit"), [(0.75, 0.03), (0.01, 0.01)])
def test_a_format_1_report_is_made_again_under_its_own_limit(tmp_path, max_kl, limit):
    folder = convert(tiny.save_model(tmp_path / "source", num_hidden_layers=1), tmp_path / "out").folder
    stored = json.loads((FOLDER / "parity.json").read_text())
    stored["files"], stored["settings"]["max_kl"] = file_hashes(FolderSource(folder)), max_kl
    (folder / "parity.json").write_text(json.dumps(stored))
    publish(folder, "you/tiny", dry_run=True)
    report = read_report(folder)
    assert (report.format, report.kl_limit, report.runtimes["mlx-lm"].status) == (2, limit, "passed")


@pytest.mark.parametrize(("name", "read"), [("parity.json", read_report), ("kv-profile.json", read_profile)])
def test_stored_results_lose_no_field(name, read):
    assert holds(read(str(FOLDER)).model_dump(mode="json"), json.loads((FOLDER / name).read_text()))


def test_a_stored_kv_setting_is_used():
    stored = json.loads((FOLDER / "kv-profile.json").read_text())["setting"]
    assert list(setting_for(FOLDER).keys) == stored["keys"]


def test_a_stored_recipe_gives_its_options(tmp_path):
    (text := tmp_path / "text.txt").touch()
    recipe = (FOLDER / "recipe.toml").read_text().replace("/models/text.txt", str(text))
    (tmp_path / "recipe.toml").write_text(recipe)
    options = read_recipe(tmp_path, source="you/tiny").variants["6bpw"].spec.options
    assert options == Options(bpw=6, calibration=text)


def test_a_stored_prompt_cache_goes_on_as_its_text_does():
    def reply(*flags):
        result = tiny.run("generate", FOLDER, "--raw", "--max-tokens", 4, "--kv-bits", 16, "--json", *flags)
        return json.loads(result.stdout)["replies"][0]["tokens"]

    resumed = reply("--prompt-cache", FIRST / "prompt.safetensors", "--prompt", "Why?")
    assert resumed == reply("--prompt", f"{SAVED_PROMPT}Why?") != reply("--prompt", "Why?")


def test_a_stored_adapter_applies_as_in_mlx_lm():
    model = load_model(FOLDER)
    apply_adapter(model, FIRST / "adapter")
    expected = logits(stock_load(str(FOLDER), adapter_path=str(FIRST / "adapter"))[0])
    assert np.abs(logits(model) - expected).max() < 1e-4 < np.abs(tiny.stock_logits(FOLDER) - expected).max()
    assert len(read_history(FIRST / "adapter" / "training.json").training) == 2


def test_a_stored_part_fits_the_parts_of_a_new_split(tmp_path):
    first, last = (part.folder for part in split(FOLDER, tmp_path / "parts", parts=2))
    shutil.copyfile(FIRST / "part.json", first / "part.json")
    assert (
        open_checkpoint(first).json("part.json")["model"] == open_checkpoint(last).json("part.json")["model"]
    )
    hidden = expand_to_float32(load_model(first))(mx.array(tiny.IDS))
    assert np.abs(expand_to_float32(load_model(last))(hidden) - tiny.stock_logits(FOLDER)).max() < 1e-4


def test_a_repaired_folder_of_format_2_opens_whole_and_still_verifies(tmp_path):
    folder, source = STORED / "format-2" / "folder", STORED / "format-2" / "source"
    stored = json.loads((folder / "parity.json").read_text())
    assert holds(read_report(folder).model_dump(mode="json"), stored)
    assert read_record(folder).matches(folder)
    assert read_record(folder).transforms
    assert "parity.json" in publish(folder, "you/tiny", dry_run=True).files
    assert verify(folder, source=source, output=tmp_path).passed


def test_a_kv_profile_of_format_2_opens_whole_and_the_card_gives_its_confirmed_loss(tmp_path):
    folder = shutil.copytree(STORED / "format-2" / "folder", tmp_path / "folder")
    shutil.copytree(STORED / "format-2" / "profile", folder, dirs_exist_ok=True)
    stored = json.loads((folder / "kv-profile.json").read_text())
    assert holds(read_profile(folder).model_dump(mode="json"), stored)
    assert list(setting_for(folder).values) == stored["setting"]["values"]
    card = publish(folder, "you/tiny", dry_run=True).card
    assert "confirmed KL is 0.00161, on the worst of 4 texts of 512 tokens" in card
