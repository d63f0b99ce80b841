"""Adapters as PEFT saves them by default, with added tokens and whole modules."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mlx_assay.convert import convert
from mlx_assay.convert.options import Options
from mlx_assay.convert.sources import float_source
from mlx_assay.reference.merges import merge_opinions
from tests import tiny
from tests.adapters.made import save_peft
from tests.inputs.checks import assert_refused

BOTH = ["embed_tokens", "lm_head"]
FORMS = {
    "only resized": {"vocabulary": 323},
    "resized, both saved": {"vocabulary": 323, "modules_to_save": BOTH},
    "resized, the embedding saved": {"vocabulary": 323, "modules_to_save": BOTH[:1]},
    "resized, the head saved": {"vocabulary": 323, "modules_to_save": BOTH[1:]},
    "resized, kept tied": {"vocabulary": 323, "modules_to_save": BOTH[:1], "ensure_weight_tying": True},
    "shrunk, with a LoRA on both": {"vocabulary": 300, "target_modules": ["q_proj", *BOTH]},
    "trainable tokens": {"trainable_token_indices": [40, 9, 200]},
    "trainable added tokens": {"vocabulary": 323, "trainable_token_indices": {"embed_tokens": [321, 322, 9]}},
}


@pytest.fixture(scope="module", params=["llama", "qwen2"])
def model(request, tmp_path_factory):
    """The second is tied."""
    is_tied = request.param == "qwen2"
    return tiny.save_model(tmp_path_factory.mktemp("base"), request.param, tie_word_embeddings=is_tied)


def assert_merges(adapter, expected):
    merged = float_source(adapter, None, Options(dtype="float32"))
    opinions = merge_opinions(merged.source.base, merged.source.adapter, merged, trust_remote_code=False)
    assert {(opinion.by, opinion.error) for opinion in opinions} == {("PEFT", 0)}
    folder = convert(adapter, adapter.with_name("out")).folder
    np.testing.assert_allclose(tiny.stock_logits(folder), expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_it_merges_to_pefts_logits(model, tmp_path, form):
    assert_merges(tmp_path / "adapter", save_peft(tmp_path / "adapter", model, **FORMS[form]))


def test_a_pickled_adapter(model, tmp_path):
    expected, file = save_peft(tmp_path / "adapter", model), tmp_path / "adapter/adapter_model.safetensors"
    torch.save(load_file(file), file.with_suffix(".bin"))
    file.unlink()
    assert_merges(tmp_path / "adapter", expected)


def test_an_adapter_that_is_empty_or_a_classifiers(model, tmp_path):
    save_peft(tmp_path / "adapter", model)
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", task_type="SEQ_CLS")
    assert_refused(tmp_path / "adapter", tmp_path, "classifier")
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: torch.zeros(0) for name in load_file(file)}, file)
    assert_refused(tmp_path / "adapter", tmp_path, "never gathered")
