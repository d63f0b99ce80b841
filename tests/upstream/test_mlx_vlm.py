"""What we read from mlx-vlm's source, and the steps of its that we repeat, against mlx-vlm itself."""

import json

import mlx.core as mx
import numpy as np
from mlx_vlm import utils
from mlx_vlm.generate import generate_step

from mlx_assay.convert import convert
from mlx_assay.upstream.mlx_vlm import definitions
from mlx_assay.upstream.mlx_vlm.models import open_definition, prompt_logits
from mlx_assay.upstream.source_text import package_folder
from tests.models.vision import others


def test_we_tell_its_vision_models_from_its_source():
    assert definitions._aliases(package_folder("mlx_vlm")) == utils.MODEL_REMAPPING
    assert all(map(definitions.has_vision_definition, ["llava", "qwen2_vl", "smolvlm"]))
    assert not definitions.has_vision_definition("gpt2")


def test_we_build_and_call_a_model_as_it_does(tmp_path):
    folder = convert(others.save(tmp_path / "source", "llava"), tmp_path / "out").folder
    model = utils.load_model(folder)
    definition, settings, _ = open_definition(json.loads((folder / "config.json").read_text()))
    assert type(model) is definition.Model
    assert (settings.text_config, settings.vision_config) == (
        model.config.text_config,
        model.config.vision_config,
    )

    ids = mx.array([[7, 8, 9, 10]])
    _, expected = next(generate_step(ids, model, None, None, max_tokens=1))
    logits = prompt_logits(model, model.language_model, ids, None, {})[0, -1]
    np.testing.assert_allclose(logits - mx.logsumexp(logits), expected, atol=1e-4)
