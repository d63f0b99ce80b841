"""Every stock definition that we cut into parts, against itself whole."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model as stock_load_model

from mlx_assay.convert.split import split
from mlx_assay.distributed.share import weight_bytes
from mlx_assay.errors import InputError
from mlx_assay.models import load_model
from mlx_assay.models.parts.ranges import splittable_types
from mlx_assay.models.registry import own_families
from mlx_assay.models.text.stock import build_stock_model

STOCK_TYPES = [name for name in splittable_types() if name not in own_families()]
WINDOW = 6
CONFIG = {
    **{"vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "attention_bias": False},
    **{"rms_norm_eps": 1e-5, "rope_theta": 1e4, "max_position_embeddings": 64, "mlp_bias": False},
    **{"sliding_window": WINDOW, "sliding_window_pattern": 2, "partial_rotary_factor": 0.5},
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **{"num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    **{"n_shared_experts": 1, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "use_qk_norm": True},
    **{"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True, "routed_scaling_factor": 1.0},
    **{"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    **{"logits_scaling": 3.0, "attention_multiplier": 0.3, "embedding_multiplier": 2.0},
    **{"residual_multiplier": 0.5, "rope_scaling": None},
}
YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
KINDS = ["sliding_attention", "full_attention"]
BY_LAYER = {"layer_types": KINDS * 2, "rope_parameters": {kind: {"rope_theta": 1e4} for kind in KINDS}}
OWN_SETTINGS = {
    "deepseek_v2": {"rope_scaling": YARN},
    "bailing_moe": {"num_shared_experts": 1},
    "laguna": BY_LAYER,
    "mellum": BY_LAYER,
}


def save(folder, model_type, tied):
    config = (
        CONFIG | {"model_type": model_type, "tie_word_embeddings": tied} | OWN_SETTINGS.get(model_type, {})
    )
    mx.random.seed(0)
    weights = {
        name: weight + 0.2 * mx.random.normal(weight.shape)
        for name, weight in tree_flatten(build_stock_model(config).parameters())
        if not (tied and model_type == "gemma3_text" and name == "lm_head.weight")
    }
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("model_type", STOCK_TYPES)
def test_one_layer_a_part_gives_mlx_lms_logits(tmp_path, model_type, tied):
    folder = save(tmp_path / "whole", model_type, tied)
    whole, _ = stock_load_model(folder)
    written = split(folder, tmp_path / "parts", parts=4)
    parts = [load_model(part.folder) for part in written]
    assert list(map(weight_bytes, parts)) == [part.bytes for part in written]
    cache, caches = make_prompt_cache(whole), [part.make_cache() for part in parts]
    for count in (WINDOW + 2, 3, 1, 1):
        states = ids = mx.random.randint(0, 96, (2, count))
        for part, own in zip(parts, caches, strict=True):
            states = part(states, cache=own)
        np.testing.assert_allclose(states, whole(ids, cache=cache), rtol=0, atol=1e-5, equal_nan=False)


def test_another_family_is_refused_with_those_that_work(tmp_path):
    with pytest.raises(InputError, match=r"olmo2 cannot be cut.*llama.*qwen3"):
        split(save(tmp_path / "whole", "olmo2", False), tmp_path / "parts", parts=2)
