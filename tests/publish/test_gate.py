"""A report passes the gate only if it is true to itself, and about a source that can prove something."""

import json
import shutil

import mlx.core as mx
import pytest

from mlx_assay.convert import convert
from mlx_assay.errors import CheckFailed
from mlx_assay.publish import gate, publish
from mlx_assay.verify import read_report, verify
from tests import tiny

REPO = "ada/tiny-8bit"
NEW_FIELDS = ["source_stamp", "source_is_copy"]


def dry_run(folder, **flags):
    return publish(folder, REPO, dry_run=True, **flags)


def resharded(folder, place):
    shutil.copytree(folder, place, ignore=shutil.ignore_patterns("model*", "conversion.json", "parity*"))
    tensors = list(mx.load(str(folder / "model.safetensors")).items())
    for half in (0, 1):
        mx.save_safetensors(place / f"model-0000{half + 1}-of-00002.safetensors", dict(tensors[half::2]))
    return place


def linked(folder, place):
    place.symlink_to(folder)
    return place


@pytest.mark.parametrize(
    "copied",
    [linked, resharded, lambda folder, place: convert(folder, place, dequantize=True).folder],
)
def test_a_pass_against_a_copy_is_no_pass(folder, verified, tmp_path, copied):
    assert "copy of it" in verify(folder, source=copied(folder, tmp_path / "copy")).warnings[-1]
    with pytest.raises(CheckFailed, match="itself or a copy"):
        dry_run(folder)
    assert "Not verified" in dry_run(folder, override_gate=True).card
    assert "parity.json" in dry_run(folder, source=verified.with_name("tiny-llama")).files


def test_the_folders_own_upload_is_a_copy(hub, folder):
    hub.serve("ada/earlier", folder)
    with pytest.raises(CheckFailed, match="itself or a copy"):
        dry_run(folder, source="ada/earlier")
    assert read_report(folder).source.id == "tiny-llama"


def test_a_report_that_did_not_look_for_a_copy_is_made_again(folder):
    tiny.edit_json(folder / "config.json", rope_theta=500.0, drop=["rope_parameters"])
    assert verify(folder, source=folder).passed
    tiny.edit_json(folder / "parity.json", drop=NEW_FIELDS, format=1, checks=[], warnings=[])
    with pytest.raises(CheckFailed, match="rope_theta"):
        dry_run(folder)


def test_another_source_of_the_same_name_gives_no_licence_and_costs_no_report(folder, tmp_path):
    other = tiny.save_model(tmp_path / "tiny-llama", seed=1)
    (other / "README.md").write_text("---\nlicense: mit\n---\n")
    before = read_report(folder)
    with pytest.raises(CheckFailed, match="did not pass against"):
        dry_run(folder, source=other)
    assert read_report(folder) == before


def test_the_reports_own_source_is_not_verified_twice(folder, verified, monkeypatch):
    monkeypatch.delattr(gate, "_verified_anew")
    assert "apache-2.0" in dry_run(folder, source=verified.with_name("tiny-llama")).card


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("conversion.passed", False),
        ("conversion.weights", "wrong"),
        ("conversion.max_abs_error", None),
        ("first_divergence", {"layer": 1, "module": "mlp", "cause": "Zeros.", "kind": "zeros"}),
        ("checks", [{"name": "ranks", "status": "failed", "detail": ""}]),
        ("checks", [{"name": "window", "status": "warning", "detail": "It is ignored."}]),
        ("quantization", None),
        ("quantization.passed", False),
        ("quantization.kl", float("nan")),
        ("quantization.blocks", [[1536, 3.0]]),
        ("settings.max_kl", 1e-12),
        ("settings.kv_bits", 4),
        ("verdict", "This is not the source's model."),
    ],
)
def test_a_pass_that_the_report_contradicts_is_no_pass(folder, place, value):
    report = section = json.loads((folder / "parity.json").read_text())
    *outer, key = place.split(".")
    for name in outer:
        section = section[name]
    section[key] = value
    (folder / "parity.json").write_text(json.dumps(report))
    with pytest.raises(CheckFailed, match="contradicts itself"):
        dry_run(folder)
    assert "Not verified" in dry_run(folder, override_gate=True).card
