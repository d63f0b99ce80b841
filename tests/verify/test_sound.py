import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.models.families import phimoe
from mlx_assay.verify import verify
from mlx_assay.verify.api import paired
from mlx_assay.verify.checks import tokenizer
from mlx_assay.verify.context import Context
from mlx_assay.verify.diagnose import departure
from mlx_assay.verify.harness.probes import ProbeOptions
from tests import tiny
from tests.adapters.made import save_peft
from tests.models import phi
from tests.models.every_family import save_family
from tests.models.vision import made, others
from tests.verify.faults import FAULTS, L1, SOURCES, grade

LAYERS = [f"model.layers.{index}" for index in range(3)]


@pytest.mark.parametrize("family", SOURCES)
def test_a_four_bit_folder_passes_with_no_rounding_in_its_conversion_error(shop, tmp_path, family):
    report = verify(shop.sound(family, 4), output=tmp_path)
    # No stock runtime is right on these Phis, whose window lies inside even their original context.
    assert (report.conversion.passed, report.passed) == (True, "phi" not in family), report.verdict
    assert report.conversion.max_abs_error < 1e-4
    assert report.quantization.kl > 0.01
    assert all(layer.conversion < 1e-5 < layer.alone for layer in report.layers)
    assert (report.experts_changed is not None) == ("moe" in family)
    statuses = {check.name.partition(",")[0]: check.status for check in report.checks}
    assert statuses["cached decoding"] == statuses["padded batch"] == "passed"
    assert ("image" in statuses) == (family == "phi3_v")


def test_two_bits_pass_the_first_verdict_and_fail_the_second(shop, tmp_path):
    report = verify(shop.sound("llama", 2), max_kl=0.3, output=tmp_path)
    assert (report.conversion.passed, report.quantization.passed, report.passed) == (True, False, False)
    assert report.first_divergence is None
    assert "--effort low" in report.verdict


def test_floats_have_no_quantization_and_a_cast_has_rounding(shop, tmp_path):
    exact = verify(shop.sound("qwen2"), output=tmp_path)
    assert (exact.passed, exact.conversion.weights, exact.quantization, exact.rounding) == (
        True,
        "exact",
        None,
        None,
    )
    cast = verify(convert(shop.source("qwen2"), tmp_path / "cast", dtype="bfloat16").folder)
    assert (cast.passed, cast.conversion.weights, cast.quantization) == (True, "rounded", None)
    assert 0 < cast.rounding.kl < 1e-3


def rescale_as_awq_does(folder, layers=LAYERS):
    for layer in layers:
        scales = mx.exp(0.5 * mx.random.normal((128,), key=mx.random.key(1)))
        folder[f"{layer}.input_layernorm.weight"] = folder[f"{layer}.input_layernorm.weight"] / scales
        for name in "qkv":
            folder[f"{layer}.self_attn.{name}_proj.weight"] = (
                folder[f"{layer}.self_attn.{name}_proj.weight"] * scales
            )
        scales = mx.exp(0.5 * mx.random.normal((256, 1), key=mx.random.key(2)))
        folder[f"{layer}.mlp.up_proj.weight"] = folder[f"{layer}.mlp.up_proj.weight"] / scales
        folder[f"{layer}.mlp.down_proj.weight"] = folder[f"{layer}.mlp.down_proj.weight"] * scales.T


def distil_as_dwq_does(folder):
    for index, (name, value) in enumerate(folder.stored.items()):
        if value.dtype != mx.uint32:
            folder.stored[name] = (
                value * (1 + 0.01 * mx.random.normal(value.shape, key=mx.random.key(index)))
            ).astype(value.dtype)


def rotate_the_residual_stream(folder):
    turn = mx.array(np.linalg.qr(np.random.default_rng(0).normal(size=(128, 128)))[0].astype(np.float32))
    readers = {"model.norm": ["lm_head"]}
    for layer in LAYERS:
        readers[f"{layer}.input_layernorm"] = [f"{layer}.self_attn.{name}_proj" for name in "qkv"]
        readers[f"{layer}.post_attention_layernorm"] = [f"{layer}.mlp.{name}_proj" for name in ("gate", "up")]
        for writer in (f"{layer}.self_attn.o_proj.weight", f"{layer}.mlp.down_proj.weight"):
            folder[writer] = turn.T @ folder[writer]
    for norm, modules in readers.items():
        for module in modules:
            folder[f"{module}.weight"] = (folder[f"{module}.weight"] * folder[f"{norm}.weight"]) @ turn
        folder[f"{norm}.weight"] = mx.ones(128)
    folder["model.embed_tokens.weight"] = folder["model.embed_tokens.weight"] @ turn


@pytest.mark.parametrize(
    ("bits", "change"),
    [
        (None, rescale_as_awq_does),
        (4, rescale_as_awq_does),
        (3, lambda folder: rescale_as_awq_does(folder, [L1])),
        (2, distil_as_dwq_does),
        (4, rotate_the_residual_stream),
    ],
)
def test_weights_changed_on_purpose_pass(shop, tmp_path, bits, change):
    report = verify(
        shop.broken("llama", bits, change, tmp_path / "changed", record=False), source=shop.source("llama")
    )
    assert (report.conversion.passed, report.conversion.weights) == (True, "calibrated"), report.verdict


def test_scales_that_no_norm_undoes_fail(shop, tmp_path):
    def forget_a_norm(folder):
        rescale_as_awq_does(folder)
        folder[f"{L1}.input_layernorm.weight"] = folder[f"{L1}.input_layernorm.weight"]

    folder = shop.broken("llama", 4, forget_a_norm, tmp_path / "changed", record=False)
    fault = verify(folder, source=shop.source("llama")).first_divergence
    assert fault.layer == 1


def test_a_calibrated_folder_passes_until_it_is_broken(shop, tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, range(3000))))
    folder = convert(
        shop.source("llama"), tmp_path / "out", bits=4, method="calibrated", calibration=text
    ).folder
    assert verify(folder).conversion.weights == "calibrated"
    for fault in FAULTS:
        if fault.name in ("gate and up swapped", "norm offset", "rope base"):
            broken = shop.broken("llama", 4, fault.inject, tmp_path / fault.name, start=folder)
            assert grade(fault, verify(broken)) == (True, True, True), fault.name


def test_mlx_lm_converts_folder_passes_given_its_source(shop, tmp_path):
    from mlx_lm.convert import convert as stock_convert

    source = shutil.copytree(shop.source("llama"), tmp_path / "source")
    (source / "LICENSE").write_text("MIT")
    stock_convert(str(source), str(tmp_path / "out"), quantize=True, quant_predicate="mixed_3_6")
    report = verify(tmp_path / "out", source=source)
    assert (report.conversion.passed, report.conversion.weights) == (True, "rounded"), report.verdict
    assert {module.width for module in report.widths} == {"3/64", "6/64"}
    assert [warning for warning in report.warnings if "licence" in warning]


def test_stock_mlx_lm_is_measured_and_a_capped_context_mends_it(shop, tmp_path):
    wrong = verify(shop.sound("phi3"), output=tmp_path).runtimes["mlx-lm"]
    assert (wrong.status, "sliding window past 20 tokens" in wrong.detail) == ("failed", True)
    source = shutil.copytree(shop.source("phi3"), tmp_path / "source")
    tiny.edit_json(source / "config.json", sliding_window=None)
    long = verify(convert(source, tmp_path / "long", context=2048).folder)
    assert (long.passed, long.runtimes["mlx-lm"].status) == (True, "warning"), long.verdict
    assert f"On short prompts its KL is {long.as_run.kl:.3g}" in long.warnings[0]
    capped = verify(convert(source, tmp_path / "capped", cap_context=True).folder)
    assert (capped.passed, capped.warnings) == (True, [])


def test_a_merged_adapter_is_part_of_the_source(shop, tmp_path):
    save_peft(tmp_path / "adapter", shop.source("qwen2"))
    folder = convert(shop.source("qwen2"), tmp_path / "out", bits=8, adapter=tmp_path / "adapter").folder
    assert verify(folder).passed
    (folder / "conversion.json").unlink()
    assert not verify(folder, source=shop.source("qwen2")).conversion.passed


def test_an_mlx_folder_with_stacked_experts_can_be_the_source(shop, tmp_path):
    report = verify(convert(shop.sound("granitemoe", 4), tmp_path / "out", dequantize=True).folder)
    assert (report.passed, report.source.id) == (True, "granitemoe-4"), report.verdict


def test_clip_is_compared_on_its_embeddings(tmp_path):
    folder = convert(made.save_clip(tmp_path / "source"), tmp_path / "out", bits=8).folder
    report = verify(folder)
    assert report.passed
    assert report.quantization.ppl is None
    config = json.loads((folder / "config.json").read_text())
    tiny.edit_json(folder / "config.json", vision_config=config["vision_config"] | {"hidden_act": "gelu"})
    fault = verify(folder).first_divergence
    assert (fault.layer, fault.module) == (None, "vision_model.encoder.layers.0.mlp")
    assert "vision_config.hidden_act" in fault.cause


def test_a_source_with_no_tokenizer_is_given_random_ids(tmp_path):
    source = tiny.save_model(tmp_path / "source", dtype=torch.float16)
    for file in (*source.glob("tokenizer*"), source / "chat_template.jinja"):
        file.unlink()
    report = verify(convert(source, tmp_path / "out", bits=8).folder)
    assert report.passed
    assert "random ids" in report.warnings[-1]


@pytest.mark.parametrize(("tokens", "passes"), [(1, True), (12, False)])
def test_one_token_may_change_experts_but_not_many(tmp_path, monkeypatch, tokens, passes):
    source = phi.save(tmp_path / "source", "phimoe", rope={}, sliding_window=None, num_hidden_layers=1)
    folder, right = convert(source, tmp_path / "out", bits=8).folder, phimoe.sparsemixer

    def tipped(logits, jitter):
        experts, weights = right(logits, jitter)
        if logits.shape[1] == 96:
            experts[0, 50 : 50 + tokens, 1] = logits[0, 50 : 50 + tokens].argmin(-1)
        return experts, weights

    monkeypatch.setattr(phimoe, "sparsemixer", tipped)
    report = verify(folder)
    assert report.passed == passes == (report.conversion.max_abs_error < 1e-4)
    assert passes == any(check.name == "router tie" for check in report.checks)


@pytest.mark.parametrize(("tokens", "passes"), [(1, True), (96, False)])
def test_a_tie_may_be_broken_by_the_rounding_of_earlier_blocks(tmp_path, monkeypatch, tokens, passes):
    """Such a tie is gone when each block is fed the reference's input."""
    source = phi.save(tmp_path / "source", "phimoe", rope={}, sliding_window=None, num_hidden_layers=1)
    folder = convert(source, tmp_path / "out", bits=8).folder
    right, locate = phimoe.sparsemixer, departure.locate

    def tipped(logits, jitter):
        experts, weights = right(logits, jitter)
        if logits.shape[1] == 96:
            experts[0, -tokens:, 1] = logits[0, -tokens:].argmin(-1)
        return experts, weights

    def locate_untipped(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(phimoe, "sparsemixer", right)
            return locate(*arguments)

    monkeypatch.setattr(phimoe, "sparsemixer", tipped)
    monkeypatch.setattr(departure, "locate", locate_untipped)
    report = verify(folder)
    assert report.passed == passes == any(check.name == "router tie" for check in report.checks)


def test_gemma_3_ties_its_head_late_and_departs_a_little(tmp_path):
    source = tiny.save_model(
        tmp_path / "source", "gemma3_text", head_dim=32, sliding_window=16, sliding_window_pattern=2
    )
    report = verify(convert(source, tmp_path / "out", bits=8).folder)
    assert report.passed, report.verdict
    assert "embedding's scale" in report.warnings[0]


def test_a_tokenizer_class_that_the_folders_type_imposes_is_named(tmp_path):
    save_family(tmp_path / "source", "qwen3_5_text")
    folder = open_checkpoint(convert(tmp_path / "source", tmp_path / "out").folder)
    with paired(folder, None, None) as pair:
        [finding, *_] = tokenizer.check(Context(pair, None, ProbeOptions(), None))
    assert finding.status == "failed" and "transformers takes Qwen3_5Tokenizer" in finding.cause


def test_a_vision_model_that_mlx_lm_cut_to_its_decoder_passes_with_a_warning(tmp_path):
    from mlx_lm.convert import convert as stock_convert

    tiny.edit_json((source := others.save(tmp_path / "source", "gemma3")) / "config.json", vocab_size=320)
    stock_convert(str(source), str(tmp_path / "out"), quantize=True)
    report = verify(tmp_path / "out", source=source)
    assert report.conversion.passed, report.verdict
    assert [warning for warning in report.warnings if "vision tower" in warning]
