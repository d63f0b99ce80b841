"""Multi-token prediction heads: stock mlx-vlm drafts with them, and `verify` holds them to PyTorch."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_vlm.generate.ar import generate_step
from mlx_vlm.speculative.drafters import load_drafter
from mlx_vlm.speculative.drafters.mtp_split import detect_mtp_splitter
from mlx_vlm.utils import load_model
from safetensors.torch import save_file

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.publish import publish
from mlx_assay.reference.cache import reference_cache
from mlx_assay.reference.draft import head_inputs, head_states, states_by_transformers
from mlx_assay.reference.model import open_reference
from mlx_assay.tasks.probes import Probe
from mlx_assay.upstream.mlx.compiling import uncompiled
from mlx_assay.upstream.mlx_vlm import drafts
from mlx_assay.verify import api, draft, verify
from mlx_assay.verify.context import Context
from mlx_assay.verify.harness.probes import ProbeOptions, ProbeSet
from tests import tiny
from tests.inputs.checks import edited_tensors
from tests.models import heads


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A function from a family to its source and its folder at 8 bits."""
    root = tmp_path_factory.mktemp("heads")

    def make(family):
        if not (root / family).exists():
            save = heads.save_with_dspark if family.endswith("-dspark") else heads.save
            convert(save(root / family, family.removesuffix("-dspark")), root / f"{family}-mlx", bits=8)
        return root / family, root / f"{family}-mlx"

    return make


def findings(folder):
    with api.paired(api.open_folder(folder), None, None) as pair, reference_cache() as cache:
        settings = api.checked_settings(None, None, None, None, False)
        context = Context(pair, cache, ProbeOptions(), settings)
        # The usual probes include a picture, and most of these models have no processor for one.
        context.probes = ProbeSet([Probe.of("text", np.random.default_rng(0).integers(320, size=60))], [])
        with uncompiled():
            return list(draft.check(context))


def greedy(model, **drafting):
    steps = generate_step(
        mx.array(tiny.IDS[:, :4]), model, None, None, max_tokens=4, temperature=0, **drafting
    )
    # On a CPU, compiling takes longer than all the rest.
    with uncompiled():
        return [int(token) for token, _ in steps]


def assert_drafts(folder):
    model, (drafter, kind) = load_model(folder), load_drafter(str(folder / "mtp"))
    assert greedy(model, draft_model=drafter, draft_kind=kind) == greedy(model)
    assert drafter.accept_lens


@pytest.mark.parametrize(
    "family",
    [
        *("qwen3_5", "qwen3_5_moe_text", "nemotron_h", "glm_moe_dsa"),
        *("qwen4_exp", "glm5_next", "granite_docling", "deepseek_v4", "inkling_mm_model"),
    ],
)
def test_mlx_vlm_drafts_with_it_and_it_is_pytorchs(converted, family):
    _, folder = converted(family)
    assert_drafts(folder)
    [finding] = findings(folder)
    assert finding.status == "passed" and "PyTorch" in finding.cause and 0.7 < finding.figure <= 1


@pytest.mark.parametrize("family", heads.DSPARK)
def test_a_head_with_no_reference_drafts_and_does_not_pass(converted, family):
    _, folder = converted(f"{family}-dspark")
    assert_drafts(folder)
    [finding] = findings(folder)
    assert finding.status == "warning" and "it was not run" in finding.cause


def test_every_head_of_a_chain_is_held_to_pytorch(converted, monkeypatch):
    def built(config, build=drafts.build_drafter):
        (spoiled := build(config)).layers[-1].hnorm.eps = 1.0
        return spoiled

    _, folder = converted("granite_docling")
    monkeypatch.setattr(drafts, "build_drafter", built)
    assert [finding.status for finding in findings(folder)] == ["failed"]


def test_a_head_in_a_file_of_its_own_is_found(converted, tmp_path):
    source = shutil.copytree(converted("mellum")[0], tmp_path / "source")
    with edited_tensors(source) as tensors:
        head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    save_file(head, source / "mtp.safetensors")
    [finding] = findings(convert(source, tmp_path / "out").folder)
    assert finding.status == "passed" and "PyTorch" in finding.cause


def test_our_joining_is_that_of_transformers_own_head(converted):
    source = open_checkpoint(converted("mellum")[0])
    inputs = head_inputs(open_reference(source), [tiny.IDS[0]])
    np.testing.assert_allclose(head_states(source, inputs), states_by_transformers(source, inputs), atol=1e-4)


def test_qwen4s_head_departs_only_in_the_norm_that_is_named(converted, monkeypatch):
    _, folder = converted("qwen4_moe_text")
    assert_drafts(folder)
    [finding] = findings(folder)
    assert finding.status == "warning" and "streams together" in finding.cause

    def built(config, build=drafts.build_drafter):
        (mended := build(config)).pre_fc_norm_hidden.group_size = config["text_config"]["hidden_size"]
        return mended

    monkeypatch.setattr(drafts, "build_drafter", built)
    assert [finding.status for finding in findings(folder)] == ["passed"]


def test_floats_are_those_that_mlx_vlm_splits_off(converted, tmp_path):
    source, _ = converted("qwen3_5")
    ours = mx.load(str(convert(source, tmp_path / "out").folder / "mtp/model.safetensors"))
    _, theirs = detect_mtp_splitter(source).prepare(source)
    assert ours.keys() == theirs.keys() and all(mx.array_equal(ours[name], theirs[name]) for name in ours)


def spoil_norms(folder):
    weights = {name: np.array(value) for name, value in mx.load(str(folder / "model.safetensors")).items()}
    weights = {
        name: mx.array(value - ("norm" in name) if value.ndim == 1 else value)
        for name, value in weights.items()
    }
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})


def spoil_config(folder):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    tiny.edit_json(folder / "config.json", text_config=text | {"rms_norm_eps": 0.1})


@pytest.mark.parametrize(
    ("spoil", "words"), [(spoil_norms, "lacks the offset of 1"), (spoil_config, "config.json")]
)
def test_a_wrong_head_fails(converted, tmp_path, spoil, words):
    folder = shutil.copytree(converted("qwen3_5")[1], tmp_path / "folder")
    spoil(folder / "mtp")
    [finding] = findings(folder)
    assert finding.status == "failed" and words in finding.cause


def test_it_is_verified_published_and_converted_again(converted, hub, tmp_path):
    folder = shutil.copytree(converted("mellum")[1], tmp_path / "folder")
    assert verify(folder).draft_agreement > 0.9
    publish(folder, "ada/drafting")
    files = hub.repos["ada/drafting"].files
    assert files["mtp/model.safetensors"] == (folder / "mtp/model.safetensors").read_bytes()
    assert b"--draft-model" in files["README.md"] and "mtp/config.json" in files
    [finding] = findings(convert(folder, tmp_path / "again", bits=4).folder)
    assert finding.status == "passed" and "in MLX" in finding.cause


def test_a_head_that_cannot_be_used_is_left_out_with_the_reason(converted, tmp_path):
    source = shutil.copytree(converted("mellum")[0], tmp_path / "source")
    with edited_tensors(source) as tensors:
        del tensors["mtp.fc.weight"]
    for given, words in ((source, "fc.weight"), (converted("glm4_moe_lite")[0], "no code that runs it")):
        made = convert(given, tmp_path / f"{given.name}-out")
        assert any(words in note for note in made.notes) and not (made.folder / "mtp").exists()
