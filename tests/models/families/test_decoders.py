"""Llama, Mistral, Phi-3 and PhiMoE against transformers and stock mlx-lm."""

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
from mlx_assay.checkpoint.config import context_length
from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.models import load_model
from mlx_assay.models.cpu_layers import expand_to_float32
from mlx_assay.models.registry import family_for
from tests import tiny
from tests.models import phi

IDS = tiny.IDS


def scaled(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e4, "factor": 4.0, **settings}}


MAKERS = {
    "llama": lambda folder: tiny.save_model(folder, tie_word_embeddings=True),
    "llama-biased-gelu": lambda folder: tiny.save_model(
        folder, attention_bias=True, mlp_bias=True, hidden_act="gelu", head_dim=64
    ),
    "llama3": lambda folder: tiny.save_model(
        folder,
        **scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    ),
    "llama-linear": lambda folder: tiny.save_model(folder, **scaled("linear")),
    "llama-yarn": lambda folder: tiny.save_model(
        folder, **scaled("yarn", original_max_position_embeddings=512)
    ),
    "mistral": lambda folder: tiny.save_model(folder, "mistral", sliding_window=phi.WINDOW),
    "phi3-4k": lambda folder: phi.save(folder, rope={}),
    "phi3-longrope": phi.save,
    "phi3-partial": lambda folder: phi.save(
        folder, rope=phi.longrope(36), partial_rotary_factor=0.75, tie_word_embeddings=True, microsoft=False
    ),
    "phimoe": lambda folder: phi.save(folder, "phimoe"),
    "phimoe-unbiased": lambda folder: phi.save(
        folder, "phimoe", attention_bias=False, lm_head_bias=False, tie_word_embeddings=True, microsoft=False
    ),
}
STOCK_IS_EXACT = {"llama", "llama3", "llama-linear", "llama-yarn"}
EXACT_WITHIN_WINDOW = {"mistral", "phi3-4k"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A function from a case's name to its source and its float conversion."""
    root = tmp_path_factory.mktemp("decoders")

    def make(name):
        if not (root / name).exists():
            convert(MAKERS[name](root / name), root / f"{name}-mlx")
        return root / name, root / f"{name}-mlx"

    return make


@torch.no_grad()
def expected_logits(source, length):
    """transformers 5's Phimoe never takes the long factors, so past the limit it gets them as short ones."""
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if config.model_type == "phimoe" and length > phi.LIMIT:
        config.rope_parameters["short_factor"] = config.rope_parameters["long_factor"]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, config=config, attn_implementation="eager", trust_remote_code=False
    )
    return model(torch.tensor(IDS[:, :length])).logits.numpy()


def error(actual, expected):
    return np.abs(np.array(actual) - expected).max()


@pytest.mark.parametrize("name", MAKERS)
def test_logits_match_whole_and_token_by_token(made, name):
    source, folder = made(name)
    model = load_model(folder)
    short, long = expected_logits(source, phi.LIMIT), expected_logits(source, 48)
    assert error(model(mx.array(IDS[:, :8])), short[:, :8]) < 1e-4
    assert error(model(mx.array(IDS[:, : phi.LIMIT])), short) < 1e-4
    assert error(model(mx.array(IDS)), long) < 1e-4

    cache = model.make_cache()
    steps = [model(mx.array(IDS[:, :10]), cache)]
    steps += [model(mx.array(IDS[:, index : index + 1]), cache) for index in range(10, 48)]
    assert error(mx.concatenate(steps, axis=1), np.concatenate([short, long[:, phi.LIMIT :]], axis=1)) < 1e-4


@pytest.mark.parametrize("name", MAKERS)
def test_stock_opens_every_output_and_differs_only_where_we_say(made, name, tmp_path):
    source, folder = made(name)
    config = json.loads((folder / "config.json").read_text())
    lengths = (8, min(48, context_length(config)))
    worst = max(error(tiny.stock_logits(folder, IDS[:, :n]), expected_logits(source, n)) for n in lengths)
    is_exact = name in STOCK_IS_EXACT or name in EXACT_WITHIN_WINDOW
    assert (worst < 1e-4, not family_for(config).deviations(config)) == (is_exact, is_exact)

    convert(source, tmp_path / "q4", bits=4)
    stock = tiny.stock_logits(tmp_path / "q4")
    assert np.isfinite(stock).all()
    if name in STOCK_IS_EXACT:
        assert error(load_model(tmp_path / "q4")(mx.array(IDS)), stock) < 1e-4


def test_dynamic_rope_grows_with_the_sequence(tmp_path):
    source = tiny.save_model(tmp_path, max_position_embeddings=16, **scaled("dynamic"))
    for length in (8, 48):
        assert error(load_model(source)(mx.array(IDS[:, :length])), expected_logits(source, length)) < 1e-4


def test_a_chunk_may_cross_the_limit_and_the_cache_may_be_trimmed_first(made):
    source, folder = made("phi3-longrope")
    model, cache = load_model(folder), [KVCache(), KVCache()]
    model(mx.array(np.concatenate([IDS[:, :25], IDS[:, :5]], axis=1)), cache)
    for layer_cache in cache:
        layer_cache.trim(5)
    assert error(model(mx.array(IDS[:, 25:]), cache), expected_logits(source, 48)[:, 25:]) < 1e-4


def test_a_cache_from_elsewhere_is_refused_at_the_limit(made):
    model = load_model(made("phi3-longrope")[1])
    cache = model.make_cache()
    model(mx.array(IDS[:, :30]), cache)
    restored = [KVCache.from_state(layer_cache.state) for layer_cache in cache]
    model(mx.array(IDS[:, 30:32]), restored)
    with pytest.raises(InputError, match="Past 32 tokens"):
        model(mx.array(IDS[:, 32:33]), restored)


@pytest.mark.parametrize("model_type", ["phi3", "phimoe"])
def test_a_capped_context_makes_stock_exact(tmp_path, model_type):
    source = phi.save(tmp_path / "source", model_type, sliding_window=1000)
    folder = convert(source, tmp_path / "out", cap_context=True).folder
    config = json.loads((folder / "config.json").read_text())
    expected = expected_logits(source, phi.LIMIT)
    assert config["context_limit"] == phi.LIMIT
    assert family_for(config).deviations(config) == []
    assert error(tiny.stock_logits(folder, IDS[:, : phi.LIMIT]), expected) < 1e-4
    assert error(load_model(folder)(mx.array(IDS[:, : phi.LIMIT])), expected) < 1e-4


def test_sparsemixer_with_negative_router_logits():
    from transformers.models.phimoe.modeling_phimoe import sparsemixer as expected_mixer

    from mlx_assay.models.families.phimoe import sparsemixer

    logits = np.random.default_rng(0).normal(-3, 0.3, (2000, 16)).astype(np.float32)
    expected_weights, expected_experts = expected_mixer(torch.tensor(logits), 0.01, training=False)
    experts, weights = sparsemixer(mx.array(logits), 0.01)
    assert (expected_weights < 0.9).float().mean() > 0.3
    assert experts.tolist() == expected_experts.tolist()
    assert error(weights, expected_weights.numpy()) < 1e-6


@torch.no_grad()
def test_the_phimoe_reference_takes_the_long_factors(made):
    source, _ = made("phimoe")
    checkpoint = open_checkpoint(source)
    reference = family_for(checkpoint.config).reference(checkpoint).eval()
    stock = transformers.PhimoeForCausalLM.from_pretrained(source)
    reference.load_state_dict(stock.state_dict())
    for length in (48, 8):
        assert (
            error(reference(torch.tensor(IDS[:, :length])).logits.numpy(), expected_logits(source, length))
            < 1e-4
        )
    assert error(stock(torch.tensor(IDS)).logits.numpy(), expected_logits(source, 48)) > 0.1


def test_phimoe_converts_from_fused_experts_and_from_its_own_output(made, tmp_path):
    source, folder = made("phimoe")
    fused = shutil.copytree(source, tmp_path / "fused")
    save_file(
        transformers.PhimoeForCausalLM.from_pretrained(source).state_dict(), fused / "model.safetensors"
    )
    assert "model.layers.0.block_sparse_moe.experts.3.w2.weight" in load_file(source / "model.safetensors")
    for index, other in enumerate((fused, folder)):
        again = convert(other, tmp_path / str(index)).folder
        assert (again / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_phimoe_runs_in_bfloat16_and_with_quantized_experts(made, tmp_path):
    folder = convert(made("phimoe")[0], tmp_path / "q", bits=4, rules=["experts=8"]).folder
    model = load_model(folder)
    mixture = model.layers[0].block_sparse_moe
    assert (mixture.switch_mlp.up_proj.bits, model.lm_head.bits, "scales" in mixture.gate) == (8, 4, False)
    packed = np.array(model(mx.array(IDS)))
    assert error(expand_to_float32(model)(mx.array(IDS)), packed) < 1e-4
    model.set_dtype(mx.bfloat16)
    logits = model(mx.array(IDS))
    assert logits.dtype == mx.bfloat16
    assert np.median(np.abs(np.array(logits.astype(mx.float32)) - packed)) < 0.05


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_scaling": phi.longrope(40)}, "short_factor has 40 numbers, and the head size needs 48"),
        ({"rope_scaling": {"type": "spiral"}}, "RoPE type 'spiral'"),
        ({"hidden_act": "wave"}, "hidden_act is 'wave'"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
    ],
)
def test_a_config_that_cannot_run_is_refused(made, tmp_path, change, message):
    source = shutil.copytree(made("phi3-longrope")[0], tmp_path / "source")
    tiny.edit_json(source / "config.json", **change)
    with pytest.raises(InputError, match=message):
        convert(source, tmp_path / "out")
