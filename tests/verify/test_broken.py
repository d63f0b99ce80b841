import shutil

import mlx.core as mx
import pytest
import torch
from safetensors.torch import load_file, save_file

from mlx_assay.convert import convert
from mlx_assay.models import decoder
from mlx_assay.models.families import llama
from mlx_assay.verify import verify
from tests import tiny
from tests.verify.faults import FAULTS, L1, grade

BY_NAME = {fault.name: fault for fault in FAULTS}
# `python -m benchmarks.parity.faults` crosses every fault with every family and width.
SAMPLE = {
    ("llama", None): ["norm epsilon", "square transposed", "head tied", "layer lost", "noise", "token ids"],
    ("llama", 4): [
        *("rope base", "keys and values swapped", "rope rows interleaved", "norm offset", "NaN"),
        *("oblong transposed", "scales doubled", "wrong width listed", "head holds the embedding"),
        *("weight scaled by 1.2", "unused token's row lost", "chat template", "stop id"),
    ],
    ("llama", 2): ["gate and up swapped", "activation"],
    ("phi3", 4): ["window off by one", "fused halves swapped"],
    ("phimoe", 4): ["experts misordered", "bias lost"],
    ("granitemoe", 4): ["experts a token", "residual multiplier"],
    ("phi3_v", 4): ["tower transposed"],
}


@pytest.mark.parametrize(("family", "bits", "name"), [(*key, name) for key in SAMPLE for name in SAMPLE[key]])
def test_a_fault_is_found_placed_and_named(shop, tmp_path, family, bits, name):
    report = verify(shop.broken(family, bits, BY_NAME[name].inject, tmp_path / "broken"), max_kl=100)
    assert grade(BY_NAME[name], report) == (True, True, True), report.first_divergence
    assert not report.passed


def test_mlx_lm_convert_loses_the_rope_base_that_transformers_5_saves(tmp_path):
    from mlx_lm.convert import convert as stock_convert

    source = tiny.save_model(tmp_path / "source", rope_theta=5e5)
    stock_convert(str(source), str(tmp_path / "out"), quantize=True)
    fault = verify(tmp_path / "out", source=source).first_divergence
    assert (fault.layer, fault.module) == (0, "model.layers.0.self_attn")
    assert "mlx-lm" in fault.cause
    assert "rope_theta is absent and should be 500000.0" in fault.cause


@pytest.mark.parametrize("size", [1e5, 6e4])
def test_float16_overflow_in_a_weight_or_an_activation(shop, tmp_path, size):
    source = shutil.copytree(shop.source("llama"), tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    weights[name := f"{L1}.mlp.down_proj.weight"][3, :8] = torch.tensor(size)
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    folder = convert(source, tmp_path / "out").folder
    assert verify(folder).passed
    halves = {
        key: value.astype(mx.float16) for key, value in mx.load(str(folder / "model.safetensors")).items()
    }
    mx.eval(halves)
    mx.save_safetensors(str(folder / "model.safetensors"), halves, {"format": "mlx"})
    (folder / "conversion.json").unlink()
    fault = verify(folder, source=source).first_divergence
    assert (fault.layer, f"{fault.module}.weight", fault.kind) == (1, name, "overflow")


def test_a_wrong_definition_is_placed_and_no_cause_is_guessed(shop, tmp_path, monkeypatch):
    folder, right = shop.sound("llama", 4), llama.MLP.__call__
    monkeypatch.setattr(llama.MLP, "__call__", lambda self, x: 1.01 * right(self, x))
    fault = verify(folder, output=tmp_path).first_divergence
    assert (fault.layer, fault.module, fault.kind) == (0, "model.layers.0.mlp", "unknown")


def test_a_fault_that_only_cached_decoding_shows(shop, tmp_path, monkeypatch):
    folder, right = shop.sound("llama"), decoder.attend
    monkeypatch.setattr(decoder, "attend", lambda q, k, v, cache, **rest: right(q, k, v, None, **rest))
    assert verify(folder, output=tmp_path).first_divergence.kind == "cache"


def test_a_window_past_the_short_probe_is_reached_or_said_not_to_be(tmp_path, monkeypatch):
    from mlx_assay.tasks import lengths

    # With one full layer, mlx-lm runs the window, and so the folder keeps its whole context.
    window = {"use_sliding_window": True, "sliding_window": 200, "max_window_layers": 1}
    folder = convert(tiny.save_model(tmp_path / "source", "qwen2", **window), tmp_path / "out").folder
    monkeypatch.setattr(lengths, "_DEFAULT_PRODUCTS", 0)

    def coverage(**flags):
        return next(check for check in verify(folder, **flags).checks if "window" in check.name)

    assert (coverage().status, coverage(long=True).status) == ("skipped", "passed")
    assert "--long" in coverage().detail
    tiny.edit_json(folder / "config.json", sliding_window=None)
    assert "sliding_window is null and should be 200" in verify(folder).first_divergence.cause


def test_another_model_is_not_taken_for_a_calibrated_one(shop, tmp_path):
    other = tiny.save_model(tmp_path / "other", seed=1, num_hidden_layers=3)
    assert not verify(shop.sound("llama", 2), source=other, output=tmp_path).conversion.passed


def test_a_model_that_raises_when_run_and_a_stray_weight_file(shop, tmp_path):
    folder = shutil.copytree(shop.sound("granitemoe", 4), tmp_path / "out")
    tiny.edit_json(folder / "config.json", num_experts_per_tok=99)
    assert "num_experts_per_tok is 99 and should be 2" in verify(folder).verdict
    shutil.copy(shop.sound("granitemoe") / "model.safetensors", folder / "model-old.safetensors")
    assert verify(folder).first_divergence.module == "model-old.safetensors"


def test_a_wrong_setting_fails_even_where_its_effect_is_within_the_tolerance(shop, tmp_path):
    folder = shutil.copytree(shop.sound("llama", 4), tmp_path / "out")
    tiny.edit_json(folder / "config.json", rope_theta=10000.4)
    report = verify(folder)
    assert report.conversion.max_abs_error < 3e-4
    assert (report.first_divergence.module, report.first_divergence.kind) == (
        "model.layers.0.self_attn",
        "config",
    )
