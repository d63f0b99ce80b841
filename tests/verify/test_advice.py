import inspect
import textwrap

import pytest
import safetensors.torch

from mlx_assay.convert import convert
from mlx_assay.verify import read_report, verify
from tests import tiny

pytestmark = pytest.mark.advice


def with_outliers(folder, name, factor):
    """One weight of each group is large, and meets an input that is zero. So only rounding feels it."""
    tiny.save_model(folder, num_hidden_layers=4)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    muted = {
        "lm_head.weight": "model.norm.weight",
        "model.layers.2.mlp.down_proj.weight": "model.layers.2.mlp.up_proj.weight",
    }
    weights[muted[name]][::64] = 0
    weights[name][:, ::64] = factor * weights[name].std()
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("name", "factor", "words", "rule"),
    [
        ("lm_head.weight", 40, "the head", "head="),
        (
            "model.layers.2.mlp.down_proj.weight",
            150,
            "model.layers.2.mlp.down_proj",
            "layers.2.mlp.down_proj=",
        ),
    ],
)
def test_the_cause_is_named_and_the_measured_advice_holds(tmp_path, name, factor, words, rule):
    source = with_outliers(tmp_path / "source", name, factor)
    result = tiny.run("convert", source, "--bits", 4, "-o", tmp_path / "plain", "--max-kl", 0.05)
    report = read_report(tmp_path / "plain")
    assert report.grade in ("fair", "poor") and 1 <= len(report.advice) <= 3
    assert (report.loss_shares[0].name, report.loss_shares[0].share > 0.4) == (words, True)
    assert f"Grade         {report.grade}. It " in result.output
    assert f"Lost in       {words}" in result.output
    assert all(each.estimated == ("--effort" in each.flags) for each in report.advice)
    page = (tmp_path / "plain" / "parity.html").read_text()
    assert 'class="note passed"' not in page and "What would be better" in page

    [advice] = [each for each in report.advice if not each.estimated]
    assert any(rule in flag for flag in advice.flags)
    assert tiny.run("convert", source, *advice.flags, "-o", tmp_path / "better").exit_code == 0
    better = read_report(tmp_path / "better")
    assert better.bytes == advice.bytes
    assert better.as_run.kl == pytest.approx(advice.kl, rel=0.25)
    assert better.as_run.kl < report.as_run.kl / 2


def test_a_record_cannot_grant_trust_and_a_fair_folder_is_not_green(tmp_path):
    source = tiny.save_model(tmp_path / "source")
    folder = convert(source, tmp_path / "out", bits=2, trust_remote_code=True).folder
    report = verify(folder)
    assert report.passed and not report.is_good
    assert report.advice and not any("--trust-remote-code" in each.flags for each in report.advice)
    assert '<div class="note warning"><p><b>Passed.' in (folder / "parity.html").read_text()


def test_weights_that_made_up_for_each_other_are_one_cause(tmp_path):
    source = tiny.save_model(tmp_path / "source", num_hidden_layers=4)
    (text := tmp_path / "text.txt").write_text(inspect.getsource(textwrap)[:4000])
    folder = convert(source, tmp_path / "out", bits=2, rules=["up_proj=3"], effort="normal", calibration=text)
    report = verify(folder.folder)
    names = [each.name for each in report.loss_shares]
    assert names[0] == "the layers" and "attention" not in names
    advice = report.advice[0]
    # Some of the layers' weights have 3 bits, so 2 would be a step down.
    assert advice.flags[advice.flags.index("--bits") + 1] != "2"
    tiny.run("convert", source, *advice.flags, "--calibration", text, "-o", tmp_path / "better")
    assert read_report(tmp_path / "better").as_run.kl == pytest.approx(advice.kl, rel=0.25)
