from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import mlx_assay.reference.model
from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.errors import InputError
from mlx_assay.reference.model import open_reference
from tests import tiny

FAMILIES = {
    "llama": {"tie_word_embeddings": True, "dtype": torch.bfloat16},
    "phimoe": {"num_local_experts": 12},
    "granitemoe": {"num_local_experts": 4},
    "gemma2": {"head_dim": 32, "attn_logit_softcapping": 1.0},
    "gpt2": {},
    "mamba": {},
}


def logits(reference, ids=tiny.IDS):
    return reference.model(torch.tensor(ids, device=reference.device), use_cache=False).logits.cpu().numpy()


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_from_pretrained(tmp_path, monkeypatch, family):
    monkeypatch.setattr(mlx_assay.reference.model, "_LARGE", 1000)
    source = tiny.save_model(tmp_path, family, **FAMILIES[family])
    reference = open_reference(open_checkpoint(source))
    assert len(reference.blocks) == 2
    np.testing.assert_allclose(logits(reference), tiny.torch_logits(source), atol=2e-5)


def test_passes_share_each_load_and_one_block_is_resident(tmp_path):
    checkpoint = open_checkpoint(tiny.save_model(tmp_path, num_hidden_layers=3))
    reads = Counter()

    def counted(name, start, stop):
        reads[name] += 1
        return checkpoint.tensors[name].read_flat(start, stop)

    tensors = {name: replace(t, read_flat=partial(counted, name)) for name, t in checkpoint.tensors.items()}
    reference = open_reference(replace(checkpoint, tensors=tensors))
    resident = []
    for block in reference.blocks:
        block.register_forward_hook(
            lambda *_: resident.append(sum(b.mlp.up_proj.weight.is_contiguous() for b in reference.blocks))
        )
    prompts = [tiny.IDS[:, :length] for length in (5, 20, 48)]
    results = reference.run([partial(logits, reference, ids) for ids in prompts])
    assert set(reads.values()) == {1}
    assert resident == [1] * 9
    for ids, result in zip(prompts, results, strict=True):
        np.testing.assert_allclose(result, tiny.torch_logits(tmp_path, ids), atol=2e-5)


def test_remote_code_runs_only_when_trusted(tmp_path):
    source = tiny.save_model(tmp_path / "source")
    (source / "own.py").write_text(
        "import transformers\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    expected = tiny.torch_logits(source)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    tiny.edit_json(source / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(InputError, match="--trust-remote-code"):
        open_reference(open_checkpoint(source))
    reference = open_reference(open_checkpoint(source), trust_remote_code=True)
    np.testing.assert_allclose(logits(reference), expected, atol=2e-5)
