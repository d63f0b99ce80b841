"""Fails when transformers changes the source or the internals that upstream/ relies on."""

import math

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.phimoe.modeling_phimoe import PhimoeRotaryEmbedding

from mlx_assay.upstream.source_text import transformers_defaults
from mlx_assay.upstream.transformers.classes import (
    parsed_config,
    still_image_processor,
    unlisted_causal_model,
    use_stored_frequencies,
)
from mlx_assay.upstream.transformers.loading import Conversions, saved_shapes
from tests import tiny
from tests.models.vision import others


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma3_text", "mixtral"])
def test_defaults_read_from_source_are_the_classs(model_type):
    config, defaults = transformers.CONFIG_MAPPING[model_type](), transformers_defaults(model_type)
    sizes = {key: value for key, value in defaults.items() if type(value) in (int, float, bool, str)}
    assert {"vocab_size", "tie_word_embeddings"} <= sizes.keys()
    assert sizes == {key: getattr(config, key) for key in sizes}


def test_tensors_become_the_parameters_that_from_pretrained_loads(tmp_path):
    folder = tiny.save_model(tmp_path / "source", "mixtral")
    model, tensors = (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        load_file(folder / "model.safetensors"),
    )
    parameters = dict(model.named_parameters())
    assert parameters.keys() != tensors.keys(), "its experts are no longer fused on loading"
    torch.testing.assert_close(
        Conversions(model, tensors).make(parameters, tensors.get), parameters, rtol=0, atol=0
    )
    assert saved_shapes(model) == {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def test_a_tagged_infinity_is_decoded():
    config = parsed_config({"model_type": "mamba2", "time_step_limit": [0.0, {"__float__": "Infinity"}]})
    assert list(config.time_step_limit) == [0, math.inf]


def test_a_causal_model_is_built_by_its_configs_name():
    with torch.device("meta"):
        config = transformers.Mistral4Config(num_hidden_layers=1)
        assert isinstance(unlisted_causal_model(config)(config), transformers.Mistral4ForCausalLM)
    assert unlisted_causal_model(transformers.CLIPConfig()) is None


def test_phimoe_needs_our_patch_to_take_its_long_factors():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 4}
    rope |= {"short_factor": [1.0] * 2, "long_factor": [8.0] * 2, "short_mscale": 1.0, "long_mscale": 1.0}
    config = transformers.PhimoeConfig(
        hidden_size=8, num_attention_heads=2, num_key_value_heads=2, rope_parameters=rope
    )
    rotary, positions = PhimoeRotaryEmbedding(config), torch.arange(8)[None]

    def fastest_sine():
        return rotary(torch.zeros(1), positions)[1][0, :, 0]

    torch.testing.assert_close(
        fastest_sine(), positions[0].sin(), msg="transformers is mended: drop the patch"
    )
    use_stored_frequencies(rotary)
    torch.testing.assert_close(fastest_sine(), (positions[0] / 8).sin())


def test_a_processor_loads_without_its_video_part(tmp_path):
    stock = transformers.Qwen2VLProcessor
    processor = still_image_processor(stock, others.save(tmp_path / "source", "qwen2_vl"))
    assert "video_processor" in stock.get_attributes()
    assert isinstance(processor, stock)
    assert processor.image_processor
    assert not processor.video_processor


def test_a_config_a_generation_config_and_a_template_as_transformers_reads_them():
    from jinja2 import TemplateSyntaxError, nodes

    from mlx_assay.upstream.transformers import readings

    values = readings.settings_read(transformers.LlavaConfig(text_config={"model_type": "llama", "zebra": 1}))
    assert values["text_config"]["rms_norm_eps"] == 1e-6
    assert "zebra" not in values["text_config"]
    assert readings.generation_defaults()["top_p"] == 1.0
    assert readings.template_tree("{% generation %}a{% endgeneration %}").find(nodes.CallBlock)
    with pytest.raises(TemplateSyntaxError):
        readings.template_tree("{{ a | zebra }}")
