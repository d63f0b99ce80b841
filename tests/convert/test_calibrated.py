"""Calibration and budgets, from the command to stock mlx-lm's logits."""

import json
import re
import shutil
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.convert import budget as measurements
from mlx_assay.convert import convert
from mlx_assay.convert.api import plan_job
from mlx_assay.convert.options import EFFORTS, Options
from mlx_assay.convert.record import read_record
from mlx_assay.errors import InputError
from mlx_assay.models.family import block_number
from mlx_assay.publish import publish
from mlx_assay.quantize import calibrate
from mlx_assay.quantize.calibration import effort
from mlx_assay.quantize.calibration.text import read_passages
from mlx_assay.quantize.calibration.workspace import Workspace
from mlx_assay.transforms.basis import BASIS, STREAM, encode_basis, read_basis
from mlx_assay.verify import verify
from tests import tiny
from tests.models.vision.made import save_phi3_v

PROSE = max(
    (passage for passage in read_passages(None) if isinstance(passage, str)), key=lambda p: p.count(" the ")
)


@pytest.fixture(autouse=True)
def brief_learning(monkeypatch):
    monkeypatch.setattr("mlx_assay.quantize.basis.learn._SWEEPS", 2)
    monkeypatch.setattr("mlx_assay.quantize.basis.ranges._MIXING_STEPS", 30)
    monkeypatch.setitem(effort.EFFORTS, "high", effort.HIGH._replace(block_steps=40, table_steps=40))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(PROSE[:2100], encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def calibrated(llama, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    return convert(llama, folder, bits=4, method="calibrated", calibration=text).folder


def kl(source, *folders):
    """On text that calibration did not see."""
    ids = [load_tokenizer(source).encode(PROSE[3000:3400])]
    p = torch.tensor(tiny.torch_logits(source, ids)).log_softmax(-1)
    others = (torch.tensor(tiny.stock_logits(folder, ids)).log_softmax(-1) for folder in folders)
    return [float((p.exp() * (p - q)).sum(-1).mean()) for q in others]


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("phi3", {"dtype": torch.float16}),
        # With so many experts, some see few tokens or none.
        ("mixtral", {"num_local_experts": 24, "intermediate_size": 64}),
    ],
)
def test_calibration_loses_far_less_in_the_same_bytes(model_type, config, text, tmp_path, capsys):
    source = tiny.save_model(tmp_path / "source", model_type, **config)
    plain = convert(source, tmp_path / "plain", bits=3)
    low, normal, high = (convert(source, tmp_path / e, bits=3, effort=e, calibration=text) for e in EFFORTS)
    notices = capsys.readouterr().err
    assert "does not reach" not in notices
    assert re.search("will take .* on this machine.*Calibrating", notices, re.DOTALL)
    assert low.bytes == normal.bytes == high.bytes == plain.bytes
    losses = kl(source, plain.folder, low.folder, normal.folder, high.folder)
    assert losses[2] < 0.4 * losses[0]
    assert losses[3] < losses[2] < losses[1] < 0.6 * losses[0]


@pytest.mark.parametrize("change", [{"table_share": 1}, {"block_steps": 60}])
def test_admm_rounds_again_what_the_effort_names(change, llama, text, tmp_path, monkeypatch):
    def made(name, **more):
        monkeypatch.setitem(effort.EFFORTS, "normal", effort.NORMAL._replace(**{"table_share": 0} | more))
        folder = convert(llama, tmp_path / name, bits=3, effort="normal", calibration=text).folder
        assert kl(llama, folder)[0] < 0.4 * plain
        return load_file(folder / "model.safetensors")

    [plain] = kl(llama, convert(llama, tmp_path / "plain", bits=3).folder)
    before, after = made("before"), made("after", **change)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert any("layers.0.mlp" in name for name in changed)
    assert ("lm_head.weight" in changed) == ("table_share" in change)


def test_a_stopped_run_goes_on_to_the_same_bytes(llama, calibrated, text, tmp_path, monkeypatch):
    options = {"bits": 4, "method": "calibrated", "calibration": text}
    started = []

    def stop_once_in_block(stopped, function):
        def wrapped(tape, layer, *rest):
            started.append((function.__name__, layer))
            result = function(tape, layer, *rest)
            if layer == stopped and started.count(started[-1]) == 1:
                raise KeyboardInterrupt
            return result

        monkeypatch.setattr(calibrate, function.__name__, wrapped)

    stop_once_in_block(0, calibrate.block_factors)
    stop_once_in_block(1, calibrate.quantize_block)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            convert(llama, tmp_path / "resumed", **options)
    assert convert(llama, tmp_path / "resumed", **options).files == read_record(calibrated).files
    assert [layer for _, layer in started] == [1, 0, 0, 0, 1, 1]


def test_a_stopped_low_run_goes_on_to_the_same_bytes(llama, text, tmp_path, monkeypatch):
    options = {"bits": 4, "effort": "low", "calibration": text}
    whole = convert(llama, tmp_path / "whole", **options)
    kept, keep = [], Workspace.keep

    def stop_once_in_second_block(work, target, slabs):
        kept.append(block_number(target.name))
        keep(work, target, slabs)
        if kept[-1] == 1 and kept.count(1) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Workspace, "keep", stop_once_in_second_block)
    with pytest.raises(KeyboardInterrupt):
        convert(llama, tmp_path / "resumed", **options)
    assert convert(llama, tmp_path / "resumed", **options).files == whole.files
    assert (kept.count(0), kept.count(1)) == (7, 10)


def test_a_stopped_high_run_keeps_its_basis_which_verify_replays(llama, text, tmp_path, monkeypatch):
    options = {"bits": 4, "effort": "high", "calibration": text}
    whole = convert(llama, tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(calibrate, "quantize_block", Mock(side_effect=KeyboardInterrupt))
        convert(llama, tmp_path / "resumed", **options)
    monkeypatch.setattr("mlx_assay.convert.calibrated.choose_basis", None)
    assert convert(llama, tmp_path / "resumed", **options).files == whole.files
    assert [transform["id"] for transform in read_record(whole.folder).transforms] == ["basis"]
    report = verify(whole.folder)
    assert report.passed
    published = publish(whole.folder, "you/tiny", dry_run=True)
    assert BASIS in published.files
    assert "another basis" in published.card
    assert all(layer.conversion < 1e-5 and layer.accumulated < 0.3 for layer in report.layers)
    # This leaves the weights as near to the replayed source's as they were, so only PyTorch can show it.
    *basis, last = read_basis(whole.folder / BASIS)
    lopsided = last._replace(values=last.values * 0 + 1.01, sides=last.sides[:1])
    (whole.folder / BASIS).write_bytes(encode_basis([*basis, last, lopsided]))
    assert not verify(whole.folder).passed
    (whole.folder / BASIS).unlink()
    with pytest.raises(InputError, match=f"lost its {BASIS}"):
        verify(whole.folder)


@pytest.mark.parametrize("spread", [0, 2])
def test_the_stream_is_rotated_only_where_that_loses_less(spread, text, tmp_path):
    """A rotation evens out a few large channels of the embedding, and spreads a norm's uneven weights."""
    source = tiny.save_model(tmp_path / "source", num_hidden_layers=1)
    weights = load_file(source / "model.safetensors")
    weights["model.embed_tokens.weight"].view(-1)[::67] *= 1 if spread else 12
    for name in (name for name in weights if name.endswith("norm.weight")):
        weights[name] = torch.linspace(-spread, spread, 128).exp() / (1 + spread)
    # Weights that do nothing leave nothing to learn from.
    weights["model.layers.0.self_attn.o_proj.weight"] *= 0
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    folder = convert(source, tmp_path / "out", bits=4, effort="high", calibration=text).folder
    kinds = {change.kind for change in read_basis(folder / BASIS) if change.sides[0].tensor == STREAM}
    assert kinds == ({"order", "scale"} if spread else {"mix"})
    assert kl(source, folder)[0] < 0.05


def test_rules_keep_their_floats_and_modes(mixtral, text, tmp_path):
    options = {"bits": 4, "experts_only": True, "rules": ["q_proj=mxfp4"]}
    plain = convert(mixtral, tmp_path / "plain", **options)
    fitted = convert(mixtral, tmp_path / "fitted", method="calibrated", calibration=text, **options)
    before, after = (load_file(made.folder / "model.safetensors") for made in (plain, fitted))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "switch_mlp" in name}


def test_a_source_with_nan_is_refused(text, tmp_path):
    source = tiny.save_model(tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    flags = ("--bits", 4, "--method", "calibrated", "--calibration", text)
    result = tiny.run("convert", source, "-o", tmp_path / "out", *flags)
    assert (result.exit_code, "NaN" in result.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_tokenizer_from_a_larger_model_is_refused(text, tmp_path):
    source = tiny.save_model(tmp_path / "source", vocab_size=64)
    with pytest.raises(InputError, match="past the model's vocabulary"):
        convert(source, tmp_path / "out", bits=4, method="calibrated", calibration=text)


def test_a_vision_model_is_calibrated_on_its_text_side_and_verifies(text, tmp_path):
    save_phi3_v(tmp_path / "source")
    flags = ("--bits", 3, "--method", "calibrated", "--calibration", text)
    assert tiny.run("convert", tmp_path / "source", "-o", tmp_path / "out", *flags).exit_code == 1
    # Stock mlx-vlm is wrong on this family's images, so the folder is right and still does not pass.
    report = json.loads((tmp_path / "out/parity.json").read_text())
    assert (report["conversion"]["passed"], report["runtimes"]["mlx-vlm"]["status"]) == (True, "failed")
    plain = convert(tmp_path / "source", tmp_path / "plain", bits=3).folder
    before, after = (load_file(folder / "model.safetensors") for folder in (plain, tmp_path / "out"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.rpartition(".")[0] + ".scales" in before}
    assert not any("vision" in name for name in changed)


@pytest.mark.parametrize("fault", ["swapped", "scaled"])
def test_verify_tells_a_sound_folder_from_a_broken_one(fault, calibrated, tmp_path):
    assert verify(calibrated, output=tmp_path / "sound").passed
    folder = shutil.copytree(calibrated, tmp_path / "broken")
    weights = load_file(folder / "model.safetensors")
    for part in ("weight", "scales", "biases"):
        gate, up = (f"model.layers.1.mlp.{name}_proj.{part}" for name in ("gate", "up"))
        if fault == "swapped":
            weights[gate], weights[up] = weights[up], weights[gate]
        elif part != "weight":
            weights[up] *= 1.5
    save_file(weights, folder / "model.safetensors", {"format": "mlx"})
    # With no hashes on record, only the comparison with the source can show the fault.
    source = json.loads((folder / "conversion.json").read_text())["source"]
    (folder / "conversion.json").unlink()
    report = verify(folder, source=source)
    assert (report.passed, report.first_divergence.layer) == (False, 1)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A model whose second layer hardly matters."""
    source = tiny.save_model(tmp_path_factory.mktemp("uneven"), dtype=torch.bfloat16)
    weights = load_file(source / "model.safetensors")
    for name in ("mlp.down_proj", "self_attn.o_proj"):
        weights[f"model.layers.1.{name}.weight"] *= 0.05
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    return source


def test_a_budget_puts_the_bits_where_they_matter(uneven, text, tmp_path):
    plain = convert(uneven, tmp_path / "plain", bits=4)
    fitted = convert(uneven, tmp_path / "fitted", max_size=plain.bytes, calibration=text)
    assert 0.99 * plain.bytes <= fitted.bytes <= plain.bytes
    loss, uniform = kl(uneven, fitted.folder, plain.folder)
    assert loss < 0.4 * uniform
    modules = json.loads((fitted.folder / "sensitivity.json").read_text())["modules"]
    assert 0.5 < sum(module["kl"] for module in modules.values()) / loss < 2


def test_other_budgets_reuse_the_measurements(uneven, text, monkeypatch):
    plan_job(uneven, None, Options(bpw=4, calibration=text))
    monkeypatch.delattr(measurements, "_measure")
    for method in ("rtn", "calibrated"):
        for bpw in (2.6, 3.5, 5.1, 8.4, 12):
            plan = plan_job(uneven, None, Options(bpw=bpw, method=method, calibration=text)).plan
            assert 0.99 * bpw <= plan.bits_per_weight <= bpw
    options = Options(bpw=5, group_size=32, rules=("lm_head=8/64",), calibration=text)
    widths = {tensor.module: tensor.width for tensor in plan_job(uneven, None, options).plan.tensors}
    assert str(widths.pop("lm_head")) == "8/64"
    assert {width.group_size for width in widths.values() if width} == {32}


@pytest.mark.parametrize(("option", "value"), [("bpw", 1), ("max_size", "10kB")])
def test_too_small_a_budget_is_refused_with_one_that_works(option, value, uneven, text):
    with pytest.raises(InputError) as refusal:
        plan_job(uneven, None, Options(**{option: value}))
    least = re.search(r"(\S+)\.$", str(refusal.value))[1]
    options = Options(**{option: float(least) if option == "bpw" else least}, calibration=text)
    widths = {str(tensor.width) for tensor in plan_job(uneven, None, options).plan.tensors if tensor.width}
    assert widths == {"2/128"}


def test_a_token_with_massive_activations_spoils_no_other(text, tmp_path):
    source = tiny.save_model(tmp_path / "source", "llama", tie_word_embeddings=False)
    weights = load_file(source / "model.safetensors")
    ids = load_tokenizer(source).encode(PROSE[:2100])
    weights["model.embed_tokens.weight"][sorted(set(ids), key=ids.count)[-10]] *= 2048
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    plain = convert(source, tmp_path / "plain", bits=3)
    normal = convert(source, tmp_path / "normal", bits=3, effort="normal", calibration=text)
    before, after = kl(source, plain.folder, normal.folder)
    assert after < 0.5 * before
