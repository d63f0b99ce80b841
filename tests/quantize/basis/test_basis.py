"""Changes of basis, against stock mlx-lm and PEFT."""

import json
import shutil
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from mlx_assay.adapters.convert import convert_adapter
from mlx_assay.adapters.mlx_layout import apply_adapter
from mlx_assay.checkpoint import LazyTensor
from mlx_assay.convert import calibrated, convert
from mlx_assay.convert.api import plan_job
from mlx_assay.convert.options import Options
from mlx_assay.errors import InputError
from mlx_assay.models import load_model
from mlx_assay.quantize.basis import choose
from mlx_assay.quantize.basis.learn import rotation
from mlx_assay.transforms.basis import BASIS, Change, Side, encode_basis, read_basis, rebased, through
from tests import tiny
from tests.adapters import made

# With the links that two blocks have: norms, heads, MLPs, those that take scales, and the stream's.
FAMILIES = {
    "llama": (
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
        4,
        2,
        2,
        2,
        "order scale",
    ),
    "phi3": ({}, 5, 2, 2, 2, "order scale mix"),
    "mixtral": ({"num_local_experts": 4, "intermediate_size": 64}, 5, 2, 2, 2, "order scale mix"),
    "gemma2": ({"head_dim": 32}, 4, 2, 2, 2, "order scale"),
    "gpt_neox": ({"num_key_value_heads": 4, "intermediate_size": 512}, 4, 2, 2, 0, "order"),
}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @cache
    def make(model_type):
        root = tmp_path_factory.mktemp(model_type)
        source = tiny.save_model(root / "source", model_type, **FAMILIES[model_type][0])
        job = plan_job(source, None, Options())
        links = calibrated._links(job)
        changes = {
            "rotation": rotation(links, calibrated._floats(job, ())),
            "stream": [link.random(stretches=False) for kind, link in links.stream.items() if kind != "mix"],
            "norms": [link.random() for link in links.norms],
            "heads": [link.random() for link in links.heads],
            "orders": [mlp.order.random() for mlp in links.mlps],
            "scales": [mlp.scale.random() for mlp in links.mlps if mlp.scale],
        }
        return source, convert(source, root / "floats").folder, job, changes, links

    return make


def in_basis(floats, job, basis, folder):
    shutil.copytree(floats, folder)
    changed = {name: np.array(tensor.read()) for name, tensor in rebased(job.weights, basis).items()}
    save_file(
        load_file(floats / "model.safetensors") | changed, folder / "model.safetensors", {"format": "mlx"}
    )
    (folder / BASIS).write_bytes(encode_basis(basis))
    return folder


def assert_close(found, expected):
    assert np.abs(np.array(found) - expected).max() < 1e-4


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_change_keeps_the_function_in_stock_mlx_lm(family, model_type, tmp_path):
    source, floats, job, changes, links = family(model_type)
    counts = [len(changes[kind]) for kind in ("norms", "heads", "orders", "scales")]
    assert (*counts, " ".join(links.stream)) == FAMILIES[model_type][1:]
    # These two stock definitions are themselves a little off PyTorch's.
    expected = (
        tiny.stock_logits(floats) if model_type in ("gemma2", "gpt_neox") else tiny.torch_logits(source)
    )
    for kind, basis in changes.items():
        if basis:
            assert_close(tiny.stock_logits(in_basis(floats, job, basis, tmp_path / kind)), expected)


@pytest.fixture
def changed(family, tmp_path):
    def make(model_type):
        source, floats, job, changes, _ = family(model_type)
        basis = [change for basis in changes.values() for change in basis]
        return source, floats, in_basis(floats, job, basis, tmp_path / "changed")

    return make


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("phi3", {"target_modules": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head"]}),
        ("mixtral", {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}),
    ],
)
def test_a_mapped_adapter_gives_pefts_logits(changed, model_type, settings, tmp_path):
    from mlx_lm.tuner.utils import load_adapters
    from mlx_lm.utils import load_model as load_stock

    source, _, folder = changed(model_type)
    expected = made.save_peft(tmp_path / "peft", source, **settings)
    convert_adapter(tmp_path / "peft", tmp_path / "mapped", str(folder), None)
    assert_close(load_adapters(load_stock(folder)[0], tmp_path / "mapped")(mx.array(tiny.IDS)), expected)
    for adapter in ("peft", "mapped"):
        apply_adapter(model := load_model(folder), tmp_path / adapter)
        assert_close(model(mx.array(tiny.IDS)), expected)
    for base, adapter in ((folder, "peft"), (source, "mapped")):
        merged = convert(base, tmp_path / f"with-{adapter}", adapter=tmp_path / adapter).folder
        assert_close(tiny.stock_logits(merged), expected)
    assert (tmp_path / "with-peft" / BASIS).read_bytes() == (folder / BASIS).read_bytes()


def test_whole_tensors_are_mapped_and_the_merge_is_checked(changed, tmp_path):
    source, _, folder = changed("llama")
    saved = {"target_modules": ["o_proj"], "modules_to_save": ["down_proj", "input_layernorm"]}
    expected = made.save_peft(tmp_path / "peft", source, **saved)
    result = tiny.run("adapter", "merge", folder, tmp_path / "peft", "-o", tmp_path / "out", "--no-verify")
    assert result.exit_code == 0
    assert_close(tiny.stock_logits(tmp_path / "out"), expected)


def test_a_norm_cannot_be_replaced_once_the_stream_is_rotated(changed, tmp_path):
    source, _, folder = changed("phi3")
    made.save_peft(tmp_path / "peft", source, target_modules=["o_proj"], modules_to_save=["input_layernorm"])
    with pytest.raises(InputError, match="norms folded"):
        convert(folder, tmp_path / "out", adapter=tmp_path / "peft")


def test_an_mlx_lm_adapter_is_mapped_from_the_folder_that_it_names(changed, tmp_path):
    source, floats, folder = changed("llama")
    plain, own = (made.save_mlx_lm(tmp_path / f"on-{base.name}", base) for base in (floats, folder))
    assert convert_adapter(tmp_path / "on-floats", tmp_path / "mapped", str(folder), None) == "mlx-lm"
    for adapter, expected in (("mapped", plain), ("on-changed", own)):
        apply_adapter(model := load_model(folder), tmp_path / adapter)
        assert_close(model(mx.array(tiny.IDS)), expected)
    assert convert_adapter(tmp_path / "on-changed", tmp_path / "back", None, None) == "peft"
    assert_close(made.peft_logits(tmp_path / "back", source), own)
    tiny.edit_json(tmp_path / "on-changed/adapter_config.json", model=str(tmp_path / "gone"))
    with pytest.raises(InputError, match="folder that it was trained on"):
        apply_adapter(load_model(folder), tmp_path / "on-changed")
    made.save_peft(tmp_path / "dora", source, use_dora=True)
    with pytest.raises(InputError, match="DoRA"):
        apply_adapter(load_model(folder), tmp_path / "dora")


@pytest.mark.parametrize("damage", ["cut", "no order", "singular", "later format"])
def test_a_damaged_basis_is_refused(family, damage, tmp_path):
    changes = family("llama")[3]
    change = changes["orders" if damage == "no order" else "heads"][0]
    content = encode_basis([change._replace(values=change.values * (damage in ("cut", "later format")))])
    if damage == "later format":
        content = content.replace(
            json.dumps('"format":1')[1:-1].encode(), json.dumps('"format":2')[1:-1].encode()
        )
    (tmp_path / BASIS).write_bytes(content[: -9 if damage == "cut" else None])
    with pytest.raises(InputError, match="newer" if damage == "later format" else "damaged"):
        read_basis(tmp_path / BASIS)


def test_a_link_that_fails_in_the_whole_model_is_left_out(family):
    _, _, job, _, links = family("phi3")
    lopsided = replace(links, heads=[link._replace(sides=link.sides[:1]) for link in links.heads])
    shapes = {name: tensor.shape for name, tensor in job.checkpoint.tensors.items()}
    opened = partial(calibrated._opened_in, job, shapes, torch.device("cpu"))
    kept = choose._proven(lopsided, opened, calibrated._floats(job, ()), tiny.IDS[0].tolist())
    assert kept == replace(links, heads=[])


def test_a_stored_basis_still_keeps_its_models_function(tmp_path):
    stored = Path(tiny.__file__).parent / "stored"
    source, basis = stored / "format-2/source", read_basis(stored / "basis-1" / BASIS)
    assert {change.kind for change in basis} == {"order", "scale", "mix"}
    floats = convert(source, tmp_path / "floats", dtype="float32").folder
    folder = in_basis(floats, plan_job(source, None, Options()), basis, tmp_path / "changed")
    assert_close(tiny.stock_logits(folder), tiny.torch_logits(source))
    assert (folder / BASIS).read_bytes() == (stored / "basis-1" / BASIS).read_bytes()


@pytest.mark.parametrize("reads", [False, True])
def test_a_mixed_row_has_the_same_bits_however_it_is_read(reads):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((333, 256), np.float32)
    mix = Change("mix", rng.standard_normal((2, 128, 128), np.float32), (Side("w", -1, reads),))
    stored = LazyTensor.by_rows(weight.shape, weight.dtype, lambda start, stop: weight[start:stop])
    mixed = rebased({"w": stored}, [mix])["w"]
    whole = mixed.read()
    np.testing.assert_allclose(whole, through(weight, [(mix, mix.sides[0])]), rtol=1e-4, atol=1e-4)
    for start, stop in [(0, 1), (332, 333), (0, 256), *np.sort(rng.choice(333, (20, 2), replace=False))]:
        np.testing.assert_array_equal(mixed.read_rows(start, stop), whole[start:stop])
