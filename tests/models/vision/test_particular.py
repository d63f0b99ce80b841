"""Vision families that need more than the general rules, against transformers."""

import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
import transformers
from mlx.utils import tree_flatten

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.models import load_model
from mlx_assay.models.fixes import regrouped
from mlx_assay.models.layouts import lenient_sanitize
from mlx_assay.models.registry import family_for
from mlx_assay.models.vision.stock import stock_logits
from mlx_assay.reference import definition
from mlx_assay.reference.cache import reference_cache
from mlx_assay.tasks.probes import Probe, Recording
from mlx_assay.verify.api import paired
from mlx_assay.verify.diagnose.departure import Departure
from mlx_assay.verify.harness.expected import Expected
from mlx_assay.verify.harness.tolerance import gap
from tests import tiny
from tests.models.vision import made, others
from tests.models.vision.test_stock import WIDE, expected_logits, inputs_for, logits

GEMMA_TEXT = tiny.SIZES | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "head_dim": 32,
    "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 32,
    "pad_token_id": 0,
}


def save_gemma4(folder, depth, **text):
    tower = made.TOWER | {"num_key_value_heads": 1, "head_dim": 64, "position_embedding_size": 64}
    tokens = {
        f"{name}_token": f"<|{name}|>" for name in ("image", "video", "audio", "boi", "eoi", "boa", "eoa")
    }
    case = {
        "config": {
            "text_config": GEMMA_TEXT | {"global_head_dim": 32, "max_position_embeddings": 256} | text,
            "vision_config": tower | {"num_hidden_layers": depth},
        },
        "processor": {"feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"}},
        "images": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70},
        "tokens": tokens,
        "tag": "<|image|>",
    }
    return others.save(folder, "gemma4", case)


def test_a_deep_tower_may_magnify_rounding_but_no_fault(tmp_path, monkeypatch):
    from mlx_vlm.models.gemma4.vision import VisionMLP

    folder = convert(save_gemma4(tmp_path / "source", 6), tmp_path / "out").folder
    probe = Probe("image", inputs_for(folder), keep=16)
    with paired(open_checkpoint(folder), None, None) as pair, reference_cache() as cache:
        expected = Expected(pair.source.checkpoint, cache, False)
        [wanted] = expected.get([Recording(probe, blocks=True)])

        def diagnosis():
            twin = pair.twin()
            found = gap(probe, twin.run([lambda: twin.forward(probe)])[0], wanted)
            return Departure(pair, expected, probe, wanted, found).definition_fault()

        assert diagnosis().place == "magnified rounding"
        right = VisionMLP.__call__
        monkeypatch.setattr(VisionMLP, "__call__", lambda self, x: right(self, x * 1.001))
        assert diagnosis().place.startswith("vision_tower.encoder.layers.0")


def test_gemma_4_with_another_padding_token_departs_only_in_mlx_vlm_and_on_images(tmp_path):
    source = save_gemma4(tmp_path / "source", 1, pad_token_id=2)
    folder = convert(source, tmp_path / "out").folder
    inputs, text, config = inputs_for(folder), {"input_ids": tiny.IDS % 256}, open_checkpoint(folder).config
    expected = expected_logits(source, inputs)
    assert np.abs(logits(load_model(folder), inputs) - expected).max() < 1e-3
    assert np.abs(stock_logits(folder, text) - expected_logits(source, text)).max() < 1e-3
    assert np.abs(stock_logits(folder, inputs) - expected).max() > 0.1
    assert [found.id for found in family_for(config).deviations(config)] == ["image-padding"]


def test_minicpms_slices_reach_mlx_vlms_model(tmp_path):
    text = others.MAKERS["qwen3_5"]["config"]["text_config"]
    case = {
        "config": {"text_config": text, "vision_config": others.TOWER, "insert_layer_id": 1},
        "images": {"image_processor_type": "MiniCPMV4_6ImageProcessor", "scale_resolution": 112},
        "tokens": others.MINICPM_TOKENS,
        "tag": "<|image_pad|>",
    }
    source = others.save(tmp_path / "source", "minicpmv4_6", case)
    folder = convert(source, tmp_path / "out").folder
    inputs, model = inputs_for(folder, [made.noise(300, 110), WIDE]), load_model(folder)
    assert len(np.unique(inputs["target_sizes"].prod(1))) > 1
    expected = expected_logits(source, inputs)
    assert np.abs(stock_logits(folder, inputs) - expected).max() < 0.03
    # Its known deviation is all that is left.
    model.merger.mlp[0].act = nn.GELU()
    assert np.abs(logits(model, inputs) - expected).max() < 1e-3


def test_muse_sparks_patches_become_the_pictures_that_its_tower_cuts_alike():
    from mlx_vlm.models.muse_spark import VisionConfig, VisionModel

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "patch_size": 14}
    tower, grids = VisionModel(VisionConfig.from_dict(sizes)), np.array([[1, 2, 4], [1, 6, 2]])
    patches = np.tile(np.random.default_rng(0).normal(size=(20, 3 * 14 * 14)).astype(np.float32), 2)
    inputs = {"input_ids": tiny.IDS, "pixel_values": patches, "image_grid_thw": grids}
    pictures = regrouped({"model_type": "muse_spark", "vision_config": sizes}, inputs)["pixel_values"]
    whole = mx.concatenate([tower(mx.array(picture)) for picture in pictures])
    assert mx.allclose(whole, tower(mx.array(patches), grids), atol=1e-5)


def test_gemma_3ns_decoder_is_mended_and_gets_the_tensors_that_transformers_leaves_out():
    """The towers keep their lazy starting values: PyTorch's needs timm."""
    sizes = {"intermediate_size": [128] * 4, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]}
    text = transformers.Gemma3nTextConfig(**GEMMA_TEXT | sizes)
    reference = tiny.randomize(transformers.Gemma3nForCausalLM(text)).eval()
    config = {"model_type": "gemma3n", "text_config": text.to_dict(), "vision_config": {"hidden_size": 2048}}
    model = family_for(config).build(config)
    weights = {
        name: value for name, value in tree_flatten(model.parameters()) if "language_model" not in name
    }
    saved = reference.model.state_dict(prefix="model.language_model.")
    weights |= {name: mx.array(value.numpy()) for name, value in saved.items()}
    model.load_weights(list(lenient_sanitize(model, config)(weights).items()))
    with torch.no_grad():
        expected = reference(torch.tensor(tiny.IDS)).logits.numpy()
    assert np.abs(np.array(model(mx.array(tiny.IDS))) - expected).max() < 1e-3


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("diffusion_gemma", "denoises.*--no-verify"),
        ("florence2", "encoder-decoder.*--no-verify"),
        ("muse_spark", "only on Metal.*--no-verify"),
        ("gemma3n", "pip install timm"),
    ],
)
def test_what_cannot_be_verified_is_refused_with_its_cause(tmp_path, monkeypatch, model_type, cause):
    monkeypatch.setattr(definition, "find_spec", lambda package: None)
    config = {"model_type": model_type, "vision_config": {"hidden_size": 64}}
    (tiny.save_model(tmp_path) / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=cause):
        definition.require_reference(open_checkpoint(tmp_path), trust_remote_code=False)
