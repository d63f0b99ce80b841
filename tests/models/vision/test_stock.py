"""Models on mlx-vlm's definitions, against transformers and against mlx-vlm's own loader."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from mlx_lm.models.cache import KVCache
from safetensors.torch import load_file, save_file

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.models import load_model
from mlx_assay.models.registry import family_for
from mlx_assay.models.vision import stock
from mlx_assay.quantize.kv import make_cache
from mlx_assay.upstream.mlx_vlm import definitions
from tests import tiny
from tests.models.vision import made, others

WIDE, TALL = made.noise(168, 70), made.noise(60, 100, seed=1)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A function from a model type to its source and its float conversion."""
    root = tmp_path_factory.mktemp("vision")

    def make(model_type):
        if not (root / model_type).exists():
            convert(others.save(root / model_type, model_type), root / f"{model_type}-mlx")
        return root / model_type, root / f"{model_type}-mlx"

    return make


def inputs_for(folder, images=(WIDE,), text="What is this?"):
    checkpoint = open_checkpoint(folder)
    return family_for(checkpoint.config).image_inputs(checkpoint, text, images)


@torch.no_grad()
def expected_logits(source, inputs):
    model = transformers.AutoModelForImageTextToText.from_pretrained(source)
    return model(**{name: torch.tensor(value) for name, value in inputs.items()}).logits.numpy()


def logits(model, inputs, cache=None):
    seen = {name: value for name, value in inputs.items() if name != "input_ids"}
    return np.array(model(mx.array(inputs["input_ids"]), cache, **seen))


@pytest.mark.parametrize("model_type", ["llava", *others.MAKERS])
def test_logits_match_with_an_image_and_without(converted, model_type):
    source, folder = converted(model_type)
    model = load_model(folder)
    # mlx-vlm rounds Gemma 3's embedding scale to bfloat16, and swaps the GELUs in Qwen's MoE tower.
    tolerance = 2e-3 if model_type in ("gemma3", "qwen3_vl_moe") else 1e-4
    for inputs in (inputs_for(folder), {"input_ids": tiny.IDS}):
        assert np.abs(logits(model, inputs) - expected_logits(source, inputs)).max() < tolerance


def test_internvl_on_a_decoder_that_mlx_vlm_lacks_is_refused_by_name(tmp_path):
    config = {"text_config": others.TEXT | {"model_type": "qwen2"}, "vision_config": others.TOWER}
    model = transformers.AutoModelForImageTextToText.from_config(transformers.InternVLConfig(**config))
    model.save_pretrained(tmp_path / "source")
    result = tiny.run("convert", tmp_path / "source", "-o", tmp_path / "out")
    assert result.exit_code == 2 and "this one's is qwen2" in result.stderr


@pytest.mark.parametrize("model_type", ["llava", "llava_next", "idefics3", "qwen2_5_vl", "mistral3"])
def test_two_images_and_then_token_by_token(converted, model_type):
    source, folder = converted(model_type)
    model, inputs = load_model(folder), inputs_for(folder, [WIDE, TALL])
    ids, cache = inputs["input_ids"], model.make_cache()
    prompt = {name: value[:, :-3] if value.shape == ids.shape else value for name, value in inputs.items()}
    steps = [
        logits(model, prompt, cache),
        *(model(mx.array([[token]]), cache) for token in ids[0, -3:].tolist()),
    ]
    assert np.abs(np.concatenate(steps, axis=1) - expected_logits(source, inputs)).max() < 1e-4


@pytest.mark.parametrize("model_type", ["llava", "smolvlm", "qwen2_vl"])
def test_mlx_vlm_opens_each_output_and_a_second_conversion_changes_nothing(converted, model_type, tmp_path):
    source, folder = converted(model_type)
    inputs = inputs_for(folder)
    assert np.abs(stock.stock_logits(folder, inputs) - expected_logits(source, inputs)).max() < 1e-4
    again = convert(folder, tmp_path / "again").folder
    assert (again / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()

    quantized = convert(source, tmp_path / "q4", bits=4).folder
    scaled = [name for name in open_checkpoint(quantized).tensors if name.endswith(".scales")]
    assert scaled and all(name.startswith("language_model.") for name in scaled)
    assert np.abs(stock.stock_logits(quantized, inputs) - logits(load_model(quantized), inputs)).max() < 1e-4


def test_qwens_positions_follow_a_restored_cache_and_a_padded_row(converted):
    model, ids = load_model(converted("qwen2_5_vl")[1]), mx.array(tiny.IDS)
    expected, cache = model(ids), model.make_cache()
    model(ids[:, :30], cache)
    restored = [KVCache.from_state((*layer.state, 30)) for layer in cache]
    assert mx.abs(model(ids[:, 30:], restored) - expected[:, 30:]).max() < 1e-4

    rows, padded = mx.concatenate([ids, mx.roll(ids, 9, axis=1)]), make_cache(model, None, [0, 9])
    model(rows[:, :-1], padded)
    assert mx.abs(model(rows[:, -1:], padded)[1, 0] - expected[0, -10]).max() < 1e-4


def test_mlx_vlm_does_misplace_llava_nexts_tokens(converted):
    _, folder = converted("llava_next")
    config = open_checkpoint(folder).config
    assert family_for(config).deviations(config)
    with pytest.raises(InputError, match=r"mlx-vlm makes \d+ tokens"):
        stock.stock_logits(folder, inputs_for(folder))


def test_llava_converts_from_its_names_in_memory(converted, tmp_path):
    source, folder = converted("llava")
    other = shutil.copytree(source, tmp_path / "source")
    weights = transformers.LlavaForConditionalGeneration.from_pretrained(source).state_dict()
    assert weights.keys().isdisjoint(load_file(source / "model.safetensors"))
    save_file(weights, other / "model.safetensors")
    output = convert(other, tmp_path / "out").folder
    assert (output / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_transformers_defaults_fill_what_a_config_leaves_out(converted, tmp_path):
    """Here they are 1e4 for RoPE's base, where mlx-vlm's is 1e6, and none for a key that it requires."""
    source = shutil.copytree(converted("idefics3")[0], tmp_path / "source")
    text = json.loads((source / "config.json").read_text())["text_config"]
    del text["rope_parameters"], text["rms_norm_eps"]
    tiny.edit_json(source / "config.json", text_config=text)
    inputs = {"input_ids": tiny.IDS}
    actual = stock.stock_logits(convert(source, tmp_path / "out").folder, inputs)
    assert np.abs(actual - expected_logits(source, inputs)).max() < 1e-4


def test_a_tied_model_gets_the_head_that_its_definition_wants(converted, tmp_path):
    source = shutil.copytree(converted("idefics3")[0], tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    tiny.edit_json(source / "config.json", tie_word_embeddings=True)
    folder = convert(source, tmp_path / "out").folder
    inputs = inputs_for(folder)
    assert np.abs(stock.stock_logits(folder, inputs) - expected_logits(source, inputs)).max() < 1e-4


@pytest.mark.parametrize("model_type", ["llava", "mistral3"])
def test_no_processor_runs_the_checkpoints_code(converted, model_type, tmp_path):
    original = converted(model_type)[1]
    folder = shutil.copytree(original, tmp_path / "folder")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", "custom.T"]})
    tiny.edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.C", "AutoProcessor": "custom.P"})
    assert np.array_equal(inputs_for(folder)["input_ids"], inputs_for(original)["input_ids"])
    assert not (tmp_path / "ran").exists()


def test_a_missing_processor_is_named(converted, tmp_path):
    folder = shutil.copytree(converted("llava")[1], tmp_path / "folder")
    (folder / "processor_config.json").unlink()
    with pytest.raises(InputError, match="Cannot load the processor"):
        inputs_for(folder)


def test_without_the_extra_a_tower_is_not_dropped(monkeypatch):
    monkeypatch.setattr(definitions, "package_folder", lambda name: None)
    with pytest.raises(InputError, match=r"\[vision\]"):
        family_for({"model_type": "gemma3", "vision_config": {"hidden_size": 64}})
    assert family_for({"model_type": "gemma3"}).runtime == "mlx-lm"


@made.shallow_stock_tower()
def test_mlx_vlm_opens_phi3_v_and_is_right_only_for_one_column_of_tiles(tmp_path):
    from mlx_vlm import load

    source = made.save_phi3_v(tmp_path / "source", tower=made.SHALLOW_VIT_L, crops=2)
    tiny.edit_json(source / "config.json", drop=["auto_map"])

    def error(folder, image):
        inputs = inputs_for(folder, [image])
        return np.abs(stock.stock_logits(folder, inputs) - logits(load_model(folder), inputs)).max()

    floats, quantized = convert(source, tmp_path / "f").folder, convert(source, tmp_path / "q", bits=4).folder
    assert error(floats, WIDE) > 1
    assert error(quantized, made.noise(50, 100)) < 1e-3
    assert load(str(quantized), lazy=True)[1].tokenizer.encode("") == [0]
