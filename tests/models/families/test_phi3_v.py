"""Phi-3-Vision against transformers' parts and stock mlx-vlm."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.models import load_model
from mlx_assay.models.families.phi3_v import FAMILY
from mlx_assay.reference.model import open_reference
from tests import tiny
from tests.models.vision import made

LIMIT = 640


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return made.save_phi3_v(tmp_path_factory.mktemp("phi3_v") / "source", limit=LIMIT)


@pytest.fixture(scope="module")
def folder(source):
    return convert(source, source.with_name("mlx")).folder


@pytest.fixture(scope="module")
def reference(source):
    return open_reference(open_checkpoint(source))


def inputs_for(*grids, text="What is this?"):
    """One image for each (rows, columns), cut into exactly those tiles."""
    each = []
    for seed, (rows, columns) in enumerate(grids):
        views = np.random.default_rng(seed).normal(size=(5, 3, 336, 336)).astype(np.float32)
        views[1 + rows * columns :] = 0
        tokens = (rows * columns + 1) * 144 + 1 + (rows + 1) * 12
        each.append(([-seed - 1] * tokens + [0, 40], views, (336 * rows, 336 * columns)))
    ids, views, sizes = zip(*each, strict=True)
    return {
        "input_ids": np.array([[0, 3, *(token for part in ids for token in part), *text.encode()]]),
        "pixel_values": np.stack(views),
        "image_sizes": np.array(sizes),
    }


def expected_logits(reference, inputs):
    tensors = {name: torch.tensor(value, device=reference.device) for name, value in inputs.items()}
    return reference.run([lambda: reference.model(**tensors).logits.cpu().numpy()])[0]


def logits(model, inputs, cache=None):
    rest = {name: value for name, value in inputs.items() if name != "input_ids"}
    return np.array(model(mx.array(inputs["input_ids"]), cache=cache, **rest))


@pytest.mark.parametrize("grids", [[(1, 1)], [(1, 3)], [(3, 1)], [(2, 2)], [(1, 2), (1, 1)]], ids=str)
def test_logits_match_for_each_grid(folder, reference, grids):
    inputs = inputs_for(*grids)
    error = np.abs(logits(load_model(folder), inputs) - expected_logits(reference, inputs)).max()
    assert error < 1e-4


def test_text_alone_is_phi3(source, folder):
    config = transformers.Phi3Config.from_dict(json.loads((source / "config.json").read_text()))
    config._attn_implementation = "eager"
    with torch.no_grad():
        expected = transformers.Phi3ForCausalLM.from_pretrained(source, config=config)(torch.tensor(tiny.IDS))
    assert np.abs(np.array(load_model(folder)(mx.array(tiny.IDS))) - expected.logits.numpy()).max() < 1e-4


def test_the_cache_keeps_the_image_across_the_longrope_limit(folder, reference):
    inputs = inputs_for((1, 3), text="x" * 40)
    ids, model = inputs["input_ids"], load_model(folder)
    assert ids.shape[1] > LIMIT + 3
    cache = model.make_cache()
    logits(model, inputs | {"input_ids": ids[:, : LIMIT - 1]}, cache)
    steps = [np.array(model(mx.array(ids[:, at : at + 1]), cache)) for at in range(LIMIT - 1, LIMIT + 3)]
    expected = expected_logits(reference, inputs)[:, LIMIT : LIMIT + 3]
    assert np.abs(np.concatenate(steps[1:], axis=1) - expected).max() < 1e-4


def test_a_prompt_gets_its_template_its_images_and_bos_after_each(folder):
    images = [made.noise(900, 200), made.noise(50, 50)]
    inputs = FAMILY.image_inputs(open_checkpoint(folder), "hi", images)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    between, last = tokenizer.encode("\n"), tokenizer.encode("\nhi</s><|assistant|>")
    assert between[0] == last[0] == 0
    assert inputs["input_ids"].tolist() == [[0, 3, *[-1] * 745, *between, *[-2] * 757, *last]]
    assert inputs["image_sizes"].tolist() == [[336, 1344], [672, 672]]

    swapped = FAMILY.image_inputs(open_checkpoint(folder), "<|image_2|> or <|image_1|>?", images)
    assert np.array_equal(swapped["pixel_values"], inputs["pixel_values"][::-1])
    with pytest.raises(InputError, match=r"tags are \[1, 3\], and the number of images is 2"):
        FAMILY.image_inputs(open_checkpoint(folder), "<|image_1|><|image_3|>", images)


def test_inputs_that_do_not_agree_are_refused(folder):
    model, inputs = load_model(folder), inputs_for((1, 1))
    for change, message in [
        ({"input_ids": inputs["input_ids"][:, :100]}, "take 313 tokens, and 98 ids"),
        ({"image_sizes": None}, "needs image_sizes"),
        ({"image_sizes": [[672, 1008]]}, "2 × 3 tiles"),
    ]:
        with pytest.raises(InputError, match=message):
            logits(model, inputs | change)


def test_every_saved_form_gives_the_same_folder(source, folder, reference, tmp_path):
    """transformers 5 leaves out `vision_model.`, and a fine-tune may name the embedding twice."""
    bare = shutil.copytree(source, tmp_path / "bare")
    weights = {
        name.replace("vision_model.", ""): w for name, w in load_file(bare / "model.safetensors").items()
    }
    weights[f"{made.VISION}wte.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, bare / "model.safetensors")
    for index, other in enumerate((bare, folder)):
        again = convert(other, tmp_path / str(index)).folder
        assert (again / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()
    inputs = inputs_for((1, 1))
    from_bare = expected_logits(open_reference(open_checkpoint(bare)), inputs)
    assert np.array_equal(from_bare, expected_logits(reference, inputs))


def test_tower_and_projector_keep_floats_unless_a_rule_says_otherwise(source, tmp_path):
    def widths(name, **options):
        model = load_model(convert(source, tmp_path / name, bits=4, **options).folder)
        assert np.isfinite(logits(model, inputs_for((1, 1)))).all()
        vision = model.model.vision_embed_tokens
        parts = (vision.img_processor.vision_model.encoder.layers[0].mlp.fc1, vision.img_projection[2])
        return [getattr(part, "bits", None) for part in (*parts, model.layers[0].self_attn.qkv_proj)]

    assert widths("plain") == [None, None, 4]
    assert widths("ruled", rules=["tower=8", "projector=6"]) == [8, 6, 4]


def test_a_variant_that_we_do_not_run_is_refused(source, tmp_path):
    other = shutil.copytree(source, tmp_path / "source")
    tiny.edit_json(other / "config.json", embd_layer={"hd_transform_order": "glb_sub"})
    with pytest.raises(InputError, match="hd_transform_order is 'glb_sub'"):
        convert(other, tmp_path / "out")
