"""Two and four real processes against one."""

import shutil
from functools import cache
from itertools import product

import numpy as np
import pytest

from mlx_assay.convert import convert
from mlx_assay.convert.split import split
from mlx_assay.distributed.share import weight_bytes
from mlx_assay.models import load_model
from mlx_assay.models.cpu_layers import tune_for_device
from tests import tiny
from tests.distributed import worker

MODELS = list(product(("llama", "phi3", "phimoe"), (0, 4)))
WAYS = ("pipeline", "parts", "tensor")
ODD_WIDTHS = {"rules": ("*o_proj=3/32", "*down_proj=5/32", "*qkv_proj=6/64", "lm_head=float")}


@cache
def alone(folder):
    return worker.exercise(tune_for_device(load_model(folder)))


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return cache(lambda folder, count: split(folder, tmp_path_factory.mktemp("parts"), parts=count))


@pytest.fixture(scope="module")
def results(made, launch, parts, tmp_path_factory):
    def case(folder, parallel="pipeline", **more):
        return {"folder": folder, "parallel": parallel, **more}

    def models(count):
        cases = {}
        for (name, bits), way in product(MODELS, WAYS):
            folder = made(name, bits)
            folder = parts(folder, count)[0].folder.parent if way == "parts" else folder
            cases[f"{name} {bits} {way}"] = case(folder, way.replace("parts", "pipeline"), tuned=count == 4)
        return cases

    work = tmp_path_factory.mktemp("mismatched")
    llama, halves = made("llama", 0), [part.folder for part in parts(made("llama", 0), 2)]
    finetune = tiny.save_model(work / "one"), tiny.save_model(work / "other", seed=1)
    other_halves = [split(folder, work / f"{folder.name}-parts", parts=2) for folder in finetune]
    edited = shutil.copytree(halves[1], work / "edited")
    tiny.edit_json(edited / "config.json", rope_theta=5.0)
    coarse = convert(made("phi3"), work / "coarse", bits=4, group_size=64).folder
    on_two = {
        "odd widths": case(made("phi3", 4, **ODD_WIDTHS), "tensor"),
        "mxfp4": case(made("phimoe", 4, mode="mxfp4"), "tensor"),
        "bfloat16": case(made("llama", 0, dtype="bfloat16")),
        "own paths": [case(half) for half in halves],
        "the dtype": [case(llama), case(made("llama", 0, dtype="bfloat16"))],
        "the model's type": [case(llama), case(made("phi3", 0))],
        "the weights": [case(folder) for folder in finetune],
        "parts of two models": [case(other_halves[rank][rank].folder) for rank in range(2)],
        "config.json": [case(halves[0]), case(edited)],
        "--parallel": [case(llama), case(llama, "tensor")],
        "the parts": [case(halves[0]), case(llama)],
        "swapped": [case(half) for half in reversed(halves)],
        "four parts": case(parts(llama, 4)[0].folder.parent),
        "tensor parts": case(halves[0].parent, "tensor"),
    }
    on_four = {
        "groups": case(coarse, "tensor"),
        "heads": case(finetune[0], "tensor"),
        "layers": case(finetune[0]),
    }
    return {2: launch(2, models(2) | on_two), 4: launch(4, models(4) | on_four)}


def assert_same(ranks, expected):
    for rank in ranks:
        np.testing.assert_allclose(rank["logits"], expected["logits"], rtol=0, atol=1e-4)
        np.testing.assert_allclose(rank["steps"], expected["steps"], rtol=0, atol=1e-4)
        np.testing.assert_array_equal(rank["steps"].argmax(-1), expected["steps"].argmax(-1))
        np.testing.assert_array_equal(rank["steps"], ranks[0]["steps"])


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("name", "bits"), MODELS)
def test_ranks_give_one_processs_logits_and_greedy_reply(results, made, name, bits, way, count):
    assert_same(results[count][f"{name} {bits} {way}"], alone(made(name, bits)))


@pytest.mark.parametrize("way", WAYS)
def test_ranks_give_pytorchs_logits(results, made, way):
    expected = tiny.torch_logits(made("llama"), worker.IDS)
    np.testing.assert_allclose(results[4][f"llama 0 {way}"][3]["logits"], expected, rtol=0, atol=1e-4)


def test_tensor_parallel_cuts_every_width_and_mode(results, made):
    assert_same(results[2]["odd widths"], alone(made("phi3", 4, **ODD_WIDTHS)))
    assert_same(results[2]["mxfp4"], alone(made("phimoe", 4, mode="mxfp4")))


def test_a_pipeline_keeps_bfloat16_states(results, made):
    assert_same(results[2]["bfloat16"], worker.exercise(load_model(made("llama", 0, dtype="bfloat16"))))


def test_each_rank_can_be_given_its_part_directly(results, made):
    assert_same(results[2]["own paths"], alone(made("llama", 0)))


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize(("name", "bits"), MODELS)
def test_a_rank_holds_only_its_share(results, made, parts, name, bits, count):
    folder = made(name, bits)
    for way in WAYS:
        shares = [part.bytes for part in parts(folder, count)]
        shares = [weight_bytes(load_model(folder)) / count] * count if way == "tensor" else shares
        held = [rank["memory"] for rank in results[count][f"{name} {bits} {way}"]]
        assert held == pytest.approx(shares, rel=0.1), way


@pytest.mark.parametrize(
    "fact", ["the dtype", "the model's type", "the weights", "config.json", "--parallel", "the parts"]
)
def test_every_rank_names_a_difference(results, fact):
    assert all(f"The ranks differ in {fact}:" in rank["refusal"] for rank in results[2][fact])


@pytest.mark.parametrize(
    ("count", "case", "message"),
    [
        (2, "parts of two models", "differ in the weights"),
        (2, "swapped", "layers 2 to 3, 0 to 1, which do not follow on"),
        (2, "four parts", "Start 4 ranks with mlx.launch, not 2"),
        (2, "tensor parts", "give every machine the whole folder"),
        (4, "groups", "These counts do: 1, 2."),
        (4, "heads", "These counts do: 1, 2."),
        (4, "layers", "2 layers, too few for 4 parts"),
    ],
)
def test_what_cannot_be_shared_is_refused(results, count, case, message):
    assert all(message in rank["refusal"] for rank in results[count][case])
