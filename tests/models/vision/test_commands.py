"""Vision models through the commands."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.models.registry import family_for
from mlx_assay.reference.model import open_reference
from tests import tiny
from tests.models.vision import made

PICTURE = made.noise(200, 90)
MAKERS = {"phi3_v": lambda folder: made.save_phi3_v(folder, crops=2), "llava": made.save_llava}


@pytest.fixture(scope="module", params=MAKERS)
def source(request, tmp_path_factory):
    return MAKERS[request.param](tmp_path_factory.mktemp("commands") / "source")


@pytest.fixture
def photo(tmp_path):
    PICTURE.save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def greedy_tokens(source, images, count):
    checkpoint = open_checkpoint(source)
    inputs = family_for(checkpoint.config).image_inputs(checkpoint, "What is this?", images)
    reference = open_reference(checkpoint)
    for _ in range(count):
        tensors = {name: torch.tensor(value, device=reference.device) for name, value in inputs.items()}
        [logits] = reference.run([lambda tensors=tensors: reference.model(**tensors).logits])
        inputs["input_ids"] = np.append(inputs["input_ids"], [[int(logits[0, -1].argmax())]], axis=1)
    return inputs["input_ids"][0, -count:].tolist()


def generated_tokens(source, *flags):
    result = tiny.run("generate", source, "--prompt", "What is this?", "--max-tokens", 4, "--json", *flags)
    return json.loads(result.stdout)["replies"][0]["tokens"]


def test_generate_gives_pytorchs_tokens_for_an_image(source, photo):
    assert generated_tokens(source, "--image", photo) == greedy_tokens(source, [PICTURE], 4)


def test_a_template_that_takes_parts_gets_a_prompt_with_no_image(tmp_path):
    source = made.save_llava(tmp_path)
    assert generated_tokens(source) == greedy_tokens(source, [], 4)


def test_a_broken_image_is_bad_input(source, photo):
    photo.write_bytes(photo.read_bytes()[:500])
    result = tiny.run("generate", source, "--prompt", "hi", "--image", photo)
    assert (result.exit_code, "damaged image" in result.stderr) == (2, True)


def test_verify_proves_the_conversion_on_an_image_and_finds_a_fault_in_the_tower(source, photo, tmp_path):
    folder = tmp_path / "out"
    convert(source, folder)
    report = json.loads(tiny.run("verify", folder, "--image", photo, "--json").stdout)
    # mlx-vlm is wrong on Phi-3-Vision's images, and its processor for LLaVA raises.
    assert (report["task"], report["conversion"]["passed"], report["passed"]) == ("vision", True, False)
    assert [report["runtimes"][name]["status"] for name in ("mlx-vlm", "mlx-assay")] == ["failed", "passed"]

    weights = load_file(folder / "model.safetensors")
    [name] = [name for name in weights if name.endswith("encoder.layers.1.self_attn.v_proj.weight")]
    weights[name] = weights[name].T.contiguous()
    save_file(weights, folder / "model.safetensors", {"format": "mlx"})
    assert tiny.run("verify", folder).exit_code == 1
    report = json.loads((folder / "parity.json").read_text())
    assert "encoder.layers.1.self_attn" in report["first_divergence"]["module"]


@pytest.mark.parametrize("kind", ["CLIPModel", "CLIPVisionModel"])
@pytest.mark.parametrize("bits", [None, 8])
def test_clip_converts_and_verifies(tmp_path, kind, bits):
    source = made.save_clip(tmp_path / "source", kind)
    convert(source, tmp_path / "out", bits=bits)
    assert tiny.run("verify", tmp_path / "out").exit_code == 0
    assert json.loads((tmp_path / "out" / "parity.json").read_text())["conversion"]["max_abs_error"] < 1e-4
