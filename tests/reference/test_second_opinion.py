"""A bug in our decoders or our merge reaches the folder and the reference alike. It must still show."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.checkpoint.lora import files
from mlx_assay.checkpoint.quantized import bitsandbytes
from mlx_assay.checkpoint.quantized.grid import Grid
from mlx_assay.convert import convert, sources
from mlx_assay.convert.options import Options
from mlx_assay.convert.sources import float_source
from mlx_assay.reference import model
from mlx_assay.reference.decoders import decoding_opinions
from mlx_assay.reference.merges import merge_opinions
from mlx_assay.reference.second_opinion import unexplained_error
from mlx_assay.verify import verify
from tests import tiny
from tests.adapters import made
from tests.inputs.checks import edited_tensors
from tests.inputs.mutations import DOWN, MAKERS, NARROW, put_sample
from tests.models.every_family import save_family

SAMPLES = [name for name in MAKERS if not name.endswith(".json")]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), tie_word_embeddings=True, **NARROW)


@pytest.fixture
def source(base, tmp_path):
    return shutil.copytree(base, tmp_path / "source")


def plant_in_decoder(monkeypatch):
    right = Grid._values
    monkeypatch.setattr(Grid, "_values", lambda *args: right(*args) * np.float32(1.05))
    looked_up = bitsandbytes._blockwise

    def too_large(*args, **keys):
        values = looked_up(*args, **keys)
        return replace(values, read_flat=lambda *run: values.read_flat(*run) * np.float32(1.05))

    monkeypatch.setattr(bitsandbytes, "_blockwise", too_large)


def plant_in_merge(monkeypatch):
    right = files.Update
    monkeypatch.setattr(files, "Update", lambda a, b, scale, *rest: right(a, b, scale * 1.01, *rest))


def decoded(source):
    return list(decoding_opinions(float_source(source, None, Options(dtype="float32"))))


def merged(source, adapter):
    ours = float_source(source, None, Options(dtype="float32", adapter=str(adapter)))
    return list(merge_opinions(ours.source.base, ours.source.adapter, ours, trust_remote_code=False))


def assert_only_a_bug_shows(opinions, plant):
    sound = opinions()
    assert sound
    assert [opinion for opinion in sound if opinion.error or not opinion.by] == []
    plant()
    assert any(opinion.error for opinion in opinions())


@pytest.mark.parametrize("name", SAMPLES)
def test_each_makers_sample(source, monkeypatch, name):
    put_sample(source, name)
    assert_only_a_bug_shows(lambda: decoded(source), lambda: plant_in_decoder(monkeypatch))


@pytest.mark.parametrize(
    ("settings", "scales"),
    [
        ({"quant_method": "fp8", "weight_block_size": [16, 64]}, {"weight_scale_inv": (2, 2)}),
        ({"quant_method": "fp8", "weight_block_size": [24, 96]}, {"weight_scale_inv": (2, 2)}),
        ({"quant_method": "fp8"}, {"weight_scale": ()}),
        ({"quant_method": "fbgemm_fp8"}, {"weight_scale": (32, 1)}),
        ({"quant_algo": "NVFP4"}, {"weight_scale": (32, 8), "weight_scale_2": ()}),
    ],
)
def test_small_floats(source, monkeypatch, settings, scales):
    torch.manual_seed(0)
    with edited_tensors(source) as tensors:
        tensors |= {f"{DOWN}.{key}": 0.5 + torch.rand(shape) for key, shape in scales.items()}
        tensors[f"{DOWN}.weight"] = tensors[f"{DOWN}.weight"].to(torch.float8_e4m3fn)
        if "quant_algo" in settings:
            tensors[f"{DOWN}.weight"] = torch.randint(256, (32, 64), dtype=torch.uint8)
            tensors[f"{DOWN}.weight_scale"] = tensors[f"{DOWN}.weight_scale"].to(torch.float8_e4m3fn)
    tiny.edit_json(source / "config.json", quantization_config=settings)
    assert_only_a_bug_shows(lambda: decoded(source), lambda: plant_in_decoder(monkeypatch))


def test_gpt_oss(tmp_path, monkeypatch):
    save_family(tmp_path, "gpt_oss")
    with edited_tensors(tmp_path) as tensors:
        name = next(name for name in tensors if name.endswith("gate_up_proj"))
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, shape, dtype=torch.uint8)
    tiny.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_only_a_bug_shows(lambda: decoded(tmp_path), lambda: plant_in_decoder(monkeypatch))


@pytest.mark.parametrize("width", [{"bits": 3, "group_size": 32}, {"mode": "nvfp4"}, {"mode": "mxfp8"}])
def test_an_mlx_source(base, tmp_path, monkeypatch, width):
    folder, right = convert(base, tmp_path / "out", **width).folder, sources._decoded

    def reversed_rows(*args):
        return LazyTensor.of(right(*args).read()[::-1])

    assert_only_a_bug_shows(
        lambda: decoded(folder), lambda: monkeypatch.setattr(sources, "_decoded", reversed_rows)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True, "rank_pattern": {"v_proj": 2}, "use_rslora": True},
        {"target_modules": ["embed_tokens", "o_proj"]},
        {"target_modules": ["lm_head"], "modules_to_save": ["norm"]},
        {"vocabulary": 330, "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
)
@pytest.mark.parametrize("large", [1, 1 << 22])
@pytest.mark.filterwarnings("ignore")
def test_pefts_adapters(base, tmp_path, monkeypatch, settings, large):
    monkeypatch.setattr(model, "_LARGE", large)
    made.save_peft(tmp_path, base, **settings)
    assert_only_a_bug_shows(lambda: merged(base, tmp_path), lambda: plant_in_merge(monkeypatch))


def test_experts(tmp_path, monkeypatch):
    source = tiny.save_model(tmp_path / "source", "mixtral", num_local_experts=4, **NARROW)
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    made.save_peft(tmp_path / "peft", source, target_modules=[], target_parameters=targets)
    made.save_mlx_lm(tmp_path / "mlx", convert(source, tmp_path / "floats").folder)
    for adapter in ("peft", "mlx"):
        with monkeypatch.context() as patch:
            assert_only_a_bug_shows(lambda: merged(source, tmp_path / adapter), lambda: plant_in_merge(patch))  # noqa: B023


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_mlx_lms_adapters(base, tmp_path, monkeypatch, kind):
    keys = ["model.embed_tokens", "self_attn.o_proj", "mlp.up_proj"]
    made.save_mlx_lm(tmp_path / "adapter", convert(base, tmp_path / "floats").folder, kind=kind, keys=keys)
    assert_only_a_bug_shows(lambda: merged(base, tmp_path / "adapter"), lambda: plant_in_merge(monkeypatch))


def test_an_adapter_that_was_trained_on_a_repaired_folder(tmp_path, monkeypatch):
    source = tmp_path / "source"
    save_family(source, "glm")
    made.save_mlx_lm(tmp_path / "adapter", convert(source, tmp_path / "floats").folder)
    opinions = merged(source, tmp_path / "adapter")
    assert [opinion for opinion in opinions if opinion.error or not opinion.by] == []
    plant_in_merge(monkeypatch)
    assert all(opinion.error for opinion in merged(source, tmp_path / "adapter"))


@pytest.mark.parametrize("bug", ["decoder", "merge"])
def test_verify_fails_a_bug_that_the_reference_shares(source, tmp_path, monkeypatch, bug):
    if bug == "decoder":
        put_sample(source, "fp8_block")
        plant_in_decoder(monkeypatch)
        options, place = {}, DOWN
    else:
        made.save_peft(tmp_path / "adapter", source)
        plant_in_merge(monkeypatch)
        options, place = {"adapter": str(tmp_path / "adapter")}, "model.layers.0.self_attn.q_proj"
    report = verify(convert(source, tmp_path / "out", dtype="float32", **options).folder)
    assert not report.passed
    assert (report.first_divergence.kind, report.first_divergence.module) == ("reference", place)
    assert [check.name for check in report.checks if check.status == "failed"] == [place]


def test_the_report_says_what_is_shared(source, tmp_path):
    put_sample(source, "gptq-4")
    report = verify(convert(source, tmp_path / "out").folder)
    assert report.passed
    assert any(f"shares our gptq decoder for {DOWN}" in warning for warning in report.warnings)


def test_only_rounding_is_explained():
    theirs = torch.linspace(-1, 1, 64)
    ours = LazyTensor.of(theirs.numpy().astype(np.float16))
    assert unexplained_error(ours, theirs) == 0
    assert unexplained_error(ours, theirs * 1.01) == pytest.approx(0.009, rel=0.05)
    assert unexplained_error(ours, theirs.where(theirs < 1, torch.nan)) == np.inf
    assert unexplained_error(replace(ours, shape=(8, 8)), theirs) == np.inf
