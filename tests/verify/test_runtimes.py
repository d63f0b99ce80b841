"""`verify` describes what the stock runtime does with the folder's bytes."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import load
from safetensors.torch import load_file, save_file

from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.convert import convert
from mlx_assay.metrics import mean_kl
from mlx_assay.models.family import Deviation, Family
from mlx_assay.publish import publish
from mlx_assay.runtimes import layers, process, swift
from mlx_assay.runtimes.messages import Sweep
from mlx_assay.runtimes.mlx_lm import _logits
from mlx_assay.tasks.task import TEXT
from mlx_assay.tasks.text import built_in_windows
from mlx_assay.verify import CheckCouldNotRun, read_report, verify
from mlx_assay.verify.harness.stock import StockRun
from mlx_assay.verify.report.consistency import contradiction
from tests import tiny
from tests.models.vision import others


@pytest.fixture
def folder(shop, tmp_path):
    return shutil.copytree(shop.sound("llama", 4), tmp_path / "out")


def statuses(report):
    return {name: verdict.status for name, verdict in report.runtimes.items()}


def with_large_scores(folder):
    """A bias that all keys share cancels in the softmax, after 16-bit scores have lost their digits to it."""
    source = tiny.save_model(folder, attention_bias=True, num_hidden_layers=1, rope_theta=1e30)
    weights = load_file(source / "model.safetensors")
    # RoPE turns only the first pair of each head's values.
    weights["model.layers.0.self_attn.k_proj.bias"].view(2, 32)[:, 8:16] = 1024
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    return source


def test_as_run_is_untouched_mlx_lms_loss_and_the_advice_is_a_dtype_that_passes(tmp_path):
    source = with_large_scores(tmp_path / "source")
    folder = convert(source, tmp_path / "out", dtype="bfloat16").folder
    report, (model, _) = verify(folder), load(str(folder))
    windows = [window.ids[None] for window in built_in_windows(load_tokenizer(source), 2048)]
    logits = [np.array(model(mx.array(ids))[0].astype(mx.float32)) for ids in windows]
    wanted = np.concatenate([tiny.torch_logits(source, ids)[0] for ids in windows])
    assert report.as_run.kl == pytest.approx(mean_kl(wanted, np.concatenate(logits)), rel=0.03)
    assert (report.passed, report.conversion.passed, statuses(report)["mlx-lm"]) == (False, True, "failed")
    assert report.kl_limit < report.as_run.kl < 0.75

    best = report.advice[0]
    assert best.flags == ["--dtype", "float16"]
    assert "Use --dtype float16" in report.verdict
    assert tiny.run("convert", source, *best.flags, "-o", tmp_path / "mended").exit_code == 0
    mended = read_report(tmp_path / "mended")
    assert (mended.as_run.kl, mended.bytes) == pytest.approx((best.kl, best.bytes), rel=0.01)
    assert verify(folder, max_kl=0.75).passed


def test_the_report_names_each_runtime_and_one_worker_serves_every_folder(folder, shop, tmp_path):
    report = verify(folder)
    assert statuses(report) == {
        "mlx-lm": "passed",
        "mlx-vlm": "skipped",
        "swift": "skipped",
        "mlx-assay": "passed",
    }
    assert report.runtimes["swift"].detail.startswith("Not run.")
    stored = json.loads((folder / "parity.json").read_text())
    assert (stored["format"], stored["task"], stored["advice"], stored["behaviour"]) == (2, "text", [], None)
    assert stored["as_run"] == {"kl": report.quantization.kl, "top1": report.quantization.top1}
    worker = process._idle["mlx-lm", False]
    assert verify(shop.sound("llama"), output=tmp_path).as_run.kl > 0
    assert process._idle["mlx-lm", False] is worker
    kls = (0.01, 0.011, 0.1, 0.25, 0.26)
    assert list(map(TEXT.grade_of, kls)) == ["excellent", "good", "good", "fair", "poor"]


def test_a_folder_that_only_the_stock_loader_refuses_fails(shop, tmp_path):
    source = shutil.copytree(shop.source("llama"), tmp_path / "source")
    tiny.edit_json(source / "tokenizer_config.json", tool_parser_type="unheard_of")
    report = verify(convert(source, tmp_path / "out", bits=4).folder)
    assert (report.passed, report.as_run, statuses(report)["mlx-lm"]) == (False, None, "failed")
    assert "mlx-lm cannot open this folder" in report.verdict
    assert report.conversion.passed
    assert report.quantization.passed


@pytest.mark.parametrize(("from_tokens", "passes"), [(2047, False), (2048, True)])
def test_a_known_departure_fails_only_inside_the_declared_context(folder, monkeypatch, from_tokens, passes):
    known = Deviation("sliding-window", "mlx-lm", "ignores the window", from_tokens)
    monkeypatch.setattr(Family, "deviations", lambda *_: [known])
    assert verify(folder).passed == passes
    if not passes:
        card = publish(folder, "porter/llama", dry_run=True, override_gate=True).card
        assert card.partition("mlx-assay:start -->")[2].split()[:5] == [">", "**Do", "not", "use", "mlx-lm"]
        assert "from mlx_lm import" not in card


def test_an_unknown_departure_fails_though_quantization_loses_far_more(tmp_path, monkeypatch):
    source = tiny.save_model(tmp_path / "source", hidden_act="gelu", num_hidden_layers=1)
    monkeypatch.setattr(Family, "deviations", lambda *_: [])
    report = verify(convert(source, tmp_path / "out", bits=4).folder)
    assert report.as_run.kl < report.kl_limit
    assert (report.passed, statuses(report)["mlx-lm"], statuses(report)["mlx-assay"]) == (
        False,
        "failed",
        "passed",
    )


def test_a_crash_is_a_finding_and_a_killed_worker_an_error_that_keeps_the_report(folder, monkeypatch):
    run = StockRun._run

    def ending_with(number):
        def end(stock, worker, spool):
            worker.process.send_signal(number)
            run(stock, worker, spool)

        monkeypatch.setattr(StockRun, "_run", end)

    ending_with(signal.SIGSEGV)
    report = verify(folder, max_kl=0.2)
    assert not report.passed
    assert "mlx-lm cannot run this folder" in report.verdict
    ending_with(signal.SIGKILL)
    with pytest.raises(CheckCouldNotRun, match=r"The runtimes check.*signal 9"):
        verify(folder)
    assert read_report(folder) == report

    (folder / "generation_config.json").write_text("{}")
    monkeypatch.setattr("mlx_assay.verify.context.fit_parameters", None)
    with pytest.raises(CheckCouldNotRun):
        verify(folder)
    assert read_report(folder) is None


def test_a_worker_ends_with_a_parent_that_is_killed():
    reading, writing = os.pipe()
    # The worker inherits the pipe as well, so the pipe ends only when both processes have.
    script = f"""
import os, subprocess
from mlx_assay.runtimes import process
start = subprocess.Popen
subprocess.Popen = lambda *a, pass_fds, **k: start(*a, pass_fds=[*pass_fds, {writing}], **k)
process.start_early("mlx-lm", False)
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script], pass_fds=[writing], check=False).returncode == -9
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        assert select.select([pipe], [], [], 60)[0]
        assert pipe.read() == b""


def test_the_stock_model_holds_one_layer_and_gives_its_own_logits(tmp_path):
    folder = convert(tiny.save_model(tmp_path / "source", num_hidden_layers=12), tmp_path / "out").folder
    loaded = layers.LoadedFolder(None, lambda: load(str(folder), lazy=True)[0], _logits)
    ids, answers = tiny.IDS[:, :8], {}
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    prompts = [({"input_ids": ids}, 0), ({"input_ids": ids}, 2)]
    layers.run_sweep(loaded, Sweep(prompts), answers.__setitem__, None)
    assert mx.get_peak_memory() - before < (folder / "model.safetensors").stat().st_size / 4
    assert np.allclose(answers[0], tiny.stock_logits(folder, ids)[0], atol=1e-5)
    assert np.allclose(answers[1], answers[0][-2:], atol=1e-5)


def test_no_checkpoints_code_runs_in_a_worker_even_if_a_processor_trusts_it(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    script = f"""
import sys
sys.modules["torch"] = None
from mlx_assay.upstream.transformers.remote_code import forbid_remote_code
forbid_remote_code()
from transformers import AutoConfig
AutoConfig.from_pretrained({str(tmp_path)!r}, trust_remote_code=True)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "custom code" in result.stderr
    assert not (tmp_path / "ran").exists()


def test_the_gate_holds_each_new_field_to_the_others(folder):
    report = verify(folder)
    assert contradiction(report) is None
    wrong = report.runtimes["mlx-lm"].model_copy(update={"status": "failed"})
    for change in (
        {"as_run": None},
        {"as_run": report.as_run.model_copy(update={"kl": 0.9})},
        {"grade": "excellent"},
        {"task": None},
        {"kl_limit": 5},
        {"runtimes": {}},
        {"runtimes": report.runtimes | {"mlx-lm": wrong}},
    ):
        assert contradiction(report.model_copy(update=change)), change


@pytest.mark.parametrize(
    ("change", "files", "words"),
    [
        ({}, ["tokenizer.json"], None),
        ({}, ["tokenizer.model"], "tokenizer.json"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, ["tokenizer.json"], "RoPE"),
        ({"sliding_window": 8, "layer_types": ["sliding_attention"]}, ["tokenizer.json"], "past 8 tokens"),
        (
            {"quantization": {"bits": 4, "group_size": 64, "lm_head": {"bits": 8}}},
            ["tokenizer.json"],
            "lm_head",
        ),
    ],
)
def test_what_swifts_loader_would_refuse_or_ignore(change, files, words):
    found = list(swift.obstacles(tiny.SIZES | {"model_type": "llama", "rms_norm_eps": 1e-5} | change, files))
    assert [words in each for each in found] == [True] * bool(words)


@pytest.mark.parametrize(
    ("family", "words"), [("mistral3", None), ("qwen3_vl", "is wrong on images: its processor")]
)
def test_mlx_vlm_runs_a_vision_folder_with_its_own_processor(tmp_path, family, words):
    """This Qwen's files leave the processor to its defaults, and mlx-vlm's are not those of transformers."""
    source = others.save(tmp_path / "source", family)
    folder = convert(source, tmp_path / "out", dtype="bfloat16").folder
    for file in source.glob("*processor_config.json"):  # As a tool does that only copies them.
        (folder / file.name).write_bytes(file.read_bytes())
    report = verify(folder)
    assert (report.conversion.passed, report.passed) == (True, not words), report.verdict
    assert (words or "opens the folder") in report.runtimes["mlx-vlm"].detail
