"""A check that cannot run is an error: never a pass, and never the folder's fault."""

import json
import shutil

import pytest

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.errors import InputError
from mlx_assay.models import decoder
from mlx_assay.verify import CheckCouldNotRun, api, read_report, verify
from mlx_assay.verify.checks import settings, structure, tokenizer, weights
from mlx_assay.verify.checks.table import CHECKS
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding, failed
from mlx_assay.verify.harness.probes import ProbeOptions
from mlx_assay.verify.report.schema import VerifySettings
from mlx_assay.verify.verdict import KV, LOSS, RANKS, verdict
from tests import tiny
from tests.adapters.made import save_peft
from tests.verify.faults import FAULTS

BY_NAME = {fault.name: fault for fault in FAULTS}


def bug(*_, **__):
    raise KeyError("injected")


@pytest.fixture
def folder(shop, tmp_path):
    return shutil.copytree(shop.sound("llama", 4), tmp_path / "out")


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
def test_a_bug_in_any_check_exits_2_and_names_it(folder, monkeypatch, check):
    monkeypatch.setattr(check.run, "__code__", bug.__code__)
    result = tiny.run("verify", folder, "--json")
    assert result.exit_code == 2
    [(key, message)] = json.loads(result.stdout).items()
    assert key == "error"
    assert f"The {check.name} check could not run" in message
    assert "KeyError" in message
    assert not list(folder.glob("parity*"))


@pytest.mark.parametrize(
    ("helper", "name", "fault"),
    [
        ("harness.pair.family_for", "structure", None),
        ("weights.fit.Layout", "structure", None),
        ("harness.watch.errors_from", "function", None),  # In a tap, below the model's own frames.
        ("harness.measurements.gap", "function", None),
        ("checks.decoding.gap", "decoding", None),
        ("harness.stock.score", "runtimes", None),
        ("checks.loss.mean_kl", "loss", "float16"),
        ("diagnose.layers.errors_from", "function", "rope base"),
        ("diagnose.tensors.tensor_cause", "weights", "norm offset"),
    ],
)
def test_a_bug_in_a_helper_tap_or_diagnosis_is_an_error(shop, folder, monkeypatch, helper, name, fault):
    if fault == "float16":
        folder = folder.with_name("half")
        tiny.run("convert", shop.source("llama"), "--dtype", fault, "--no-verify", "-o", folder)
    elif fault:
        folder = shop.broken("llama", 4, BY_NAME[fault].inject, folder.with_name("broken"))
    monkeypatch.setattr(f"mlx_assay.verify.{helper}", bug)
    with pytest.raises(CheckCouldNotRun, match=f"The {name} check could not run.*KeyError"):
        verify(folder)


def test_a_bug_in_recording_the_reference_is_not_blamed_on_the_source(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("mlx_assay.reference.cache.Arrays.__setitem__", bug)
    with pytest.raises(CheckCouldNotRun, match="The function check"):
        verify(folder)


@pytest.mark.parametrize(
    ("name", "raises"),
    [
        ("function", lambda queries, cache: True),
        ("decoding", lambda queries, cache: cache is not None),
        ("decoding", lambda queries, cache: len(queries) > 1),
    ],
)
def test_a_definition_that_raises_with_the_sources_config_too_is_an_error(folder, monkeypatch, name, raises):
    right = decoder.attend
    monkeypatch.setattr(
        decoder,
        "attend",
        lambda q, k, v, cache, **rest: bug() if raises(q, cache) else right(q, k, v, cache, **rest),
    )
    with pytest.raises(CheckCouldNotRun, match=f"The {name} check could not run.*KeyError"):
        verify(folder)


def test_an_error_leaves_no_stale_report_and_stops_every_command(shop, folder, tmp_path, monkeypatch, hub):
    assert verify(folder).passed
    tiny.edit_json(folder / "generation_config.json", temperature=0.5)
    monkeypatch.setattr(structure.check, "__code__", bug.__code__)
    source = shop.source("llama")
    (recipe := tmp_path / "recipe.toml").write_text((folder / "recipe.toml").read_text())
    save_peft(tmp_path / "adapter", source)
    for command in (
        ("verify", folder),
        ("compare", folder),
        ("publish", folder, "porter/llama", "--dry-run"),
        ("convert", source, "-o", tmp_path / "converted"),
        ("adapter", "merge", source, tmp_path / "adapter", "-o", tmp_path / "merged"),
        ("run", recipe, "-o", tmp_path / "set"),
    ):
        result = tiny.run(*command)
        assert (result.exit_code, "The structure check" in result.output) == (2, True), result.output
    assert read_report(folder) is None
    assert "Traceback" in tiny.run("--debug", "verify", folder).stderr.partition("The traceback:")[0]


@pytest.mark.parametrize("error", [InputError("bad"), OSError("full"), KeyboardInterrupt()])
def test_bad_input_a_full_disk_and_an_interrupt_pass_through(folder, monkeypatch, error):
    def raising(_):
        raise error

    monkeypatch.setattr("mlx_assay.verify.context.fit_parameters", raising)
    with pytest.raises(type(error)) as raised:
        verify(folder)
    assert raised.value is error


def test_files_and_weights_are_checked_without_the_reference(shop, tmp_path):
    folder = shop.broken("llama", 4, BY_NAME["norm offset"].inject, tmp_path / "broken")
    with api.paired(open_checkpoint(folder), None, None) as pair:
        context = Context(pair, None, ProbeOptions(), VerifySettings())
        findings = [
            each for module in (structure, weights, tokenizer, settings) for each in module.check(context)
        ]
    assert verdict(findings).fault.kind == "offset"
    assert "reference" not in vars(context)


def test_the_verdict_takes_the_gravest_finding_in_any_order():
    rising = [
        Finding("warning", "licence", "Warned."),
        failed("KV cache", KV, "Cache."),
        failed("loss", LOSS, "Loss."),
        failed("ranks", RANKS, "Ranks."),
        failed("lm_head", "head", "Head."),
        Finding("error", "settings", "Bug.", check="settings"),
    ]
    for count, status in enumerate(("passed", "failed", "failed", "failed", "failed", "error"), 1):
        result = verdict(rising[:count])
        assert result == verdict(rising[:count][::-1])
        assert result.status == status
        assert result.text.endswith(rising[count - 1].cause) == (count > 1)
        assert (result.fault is not None) == (count == 5)
