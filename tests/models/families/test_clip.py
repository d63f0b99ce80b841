"""CLIP against transformers."""

import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.models import load_model
from mlx_assay.models.families.clip import FAMILY
from mlx_assay.reference.model import open_reference
from tests import tiny
from tests.models.vision import made

OUTPUTS = {
    "CLIPModel": ["logits_per_image", "image_embeds", "text_embeds"],
    "CLIPVisionModel": ["last_hidden_state", "pooler_output"],
    "CLIPVisionModelWithProjection": ["image_embeds", "last_hidden_state"],
}
IMAGES = [made.noise(90, 60), made.noise(60, 200, seed=1)]
CAPTIONS = "a cat\ntwo red circles\n" + "long " * 40


@pytest.fixture(scope="module", params=OUTPUTS)
def case(request, tmp_path_factory):
    source = made.save_clip(tmp_path_factory.mktemp("clip") / "source", request.param)
    return request.param, source, convert(source, source.with_name("mlx")).folder


def worst_error(kind, source, folder, inputs):
    with torch.no_grad():
        tensors = {name: torch.tensor(value) for name, value in inputs.items()}
        expected = getattr(transformers, kind).from_pretrained(source)(**tensors)
    outputs = load_model(folder).outputs(**inputs)
    assert sorted(outputs) == sorted(OUTPUTS[kind])
    return max(np.abs(np.array(outputs[name]) - expected[name].numpy()).max() for name in outputs)


def test_outputs_match_transformers(case):
    kind, source, folder = case
    inputs = FAMILY.image_inputs(open_checkpoint(folder), CAPTIONS, IMAGES)
    assert worst_error(kind, source, folder, inputs) < 1e-4

    reference = open_reference(open_checkpoint(source))
    tensors = {name: torch.tensor(value, device=reference.device) for name, value in inputs.items()}
    [streamed] = reference.run([lambda: reference.model(**tensors)])
    called = load_model(folder)(inputs.get("input_ids"), pixel_values=mx.array(inputs["pixel_values"]))
    assert np.abs(np.array(called) - streamed[OUTPUTS[kind][0]].cpu().numpy()).max() < 1e-4


def test_an_output_converts_to_itself(case, tmp_path):
    _, _, folder = case
    again = convert(folder, tmp_path / "again").folder
    assert (again / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_bits_reach_the_towers(case, tmp_path):
    kind, source, _ = case
    folder = convert(source, tmp_path / "q8", bits=8).folder
    tower = load_model(folder).vision_model
    assert tower.encoder.layers[0].mlp.fc1.bits == 8
    assert "scales" not in tower.embeddings.position_embedding
    inputs = FAMILY.image_inputs(open_checkpoint(folder), CAPTIONS, IMAGES)
    assert 1e-4 < worst_error(kind, source, folder, inputs) < 0.3


def test_openais_layout_with_no_tokenizer_or_processor(tmp_path):
    """Its config has the older keys and a wrong end token, and its file holds position ids."""
    source = made.save_clip(tmp_path / "source", eos_token_id=2)
    for file in [*source.glob("tokenizer*"), source / "preprocessor_config.json"]:
        file.unlink()
    config = json.loads((source / "config.json").read_text())
    stale = config["vision_config"] | {"num_attention_heads": 4}
    tiny.edit_json(source / "config.json", vision_config=stale, vision_config_dict=config["vision_config"])
    ids = {"text_model.embeddings.position_ids": torch.arange(77)[None]}
    save_file(load_file(source / "model.safetensors") | ids, source / "model.safetensors", {"format": "pt"})
    folder = convert(source, tmp_path / "out").folder
    inputs = FAMILY.image_inputs(open_checkpoint(folder), CAPTIONS, IMAGES)
    assert (inputs["input_ids"].shape, inputs["pixel_values"].shape) == ((3, 77), (2, 3, 56, 56))
    assert worst_error("CLIPModel", source, folder, inputs) < 1e-4


def test_a_tower_converts_from_either_naming(tmp_path):
    source = made.save_clip(tmp_path / "source", "CLIPVisionModel")
    weights = {
        name.removeprefix("vision_model."): w for name, w in load_file(source / "model.safetensors").items()
    }
    written = set()
    for prefix in ("", "vision_model."):
        other = shutil.copytree(source, tmp_path / f"from-{prefix}")
        save_file({prefix + name: weight for name, weight in weights.items()}, other / "model.safetensors")
        written.add(convert(other, tmp_path / f"to-{prefix}").files["model.safetensors"])
    assert len(written) == 1


def test_inputs_that_do_not_fit_are_refused(tmp_path):
    source = made.save_clip(tmp_path)
    model = load_model(source)
    with pytest.raises(InputError, match=r"must be \[3, 56, 56\], and is \[56, 56, 3\]"):
        model(pixel_values=np.zeros((1, 56, 56, 3)))
    with pytest.raises(InputError, match="77 tokens at most"):
        model(mx.zeros((1, 78), mx.int32))
    with pytest.raises(InputError, match="limit of 200 to 1"):
        FAMILY.image_inputs(open_checkpoint(source), "a strip", [made.noise(4000, 2)])


@pytest.mark.parametrize("bits", [None, 4])
def test_mlx_vlms_tower_takes_the_output(tmp_path, bits):
    """mlx-vlm has no loader for CLIP, but its LLaVA holds one."""
    from mlx_vlm.models.llava import VisionConfig, VisionModel

    folder = convert(
        made.save_clip(tmp_path / "source", "CLIPVisionModel"), tmp_path / "out", bits=bits
    ).folder
    config, weights = open_checkpoint(folder).config, mx.load(str(folder / "model.safetensors"))
    tower = VisionModel(VisionConfig.from_dict(config))
    nn.quantize(tower, class_predicate=lambda path, _: f"{path}.scales" in weights)
    tower.load_weights(list(weights.items()))
    pixels = mx.random.normal((1, 3, 56, 56), key=mx.random.key(0))
    assert mx.abs(tower(pixels.moveaxis(1, -1))[1] - load_model(folder)(pixel_values=pixels)).max() < 1e-4
