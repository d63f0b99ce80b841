"""Whole models on quantized caches: ours, and stock mlx-lm families of each kind of cache."""

import importlib
from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_map
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import RotatingKVCache

from mlx_assay.errors import InputError
from mlx_assay.metrics import log_softmax
from mlx_assay.models.registry import own_families
from mlx_assay.quantize.kv import Setting, make_cache, reorder
from mlx_assay.quantize.kv.decoding import batch
from mlx_assay.quantize.kv.decoding.prefixes import shared_prefixes
from mlx_assay.quantize.kv.decoding.request import Decoding, Prompt
from mlx_assay.quantize.kv.decoding.room import room_for
from mlx_assay.quantize.kv.decoding.sequences import batching_of
from mlx_assay.quantize.kv.layers import kind
from tests import chance

SIZES = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
MAMBA = {"mamba_d_conv": 4, "mamba_d_state": 8, "mamba_n_groups": 1, "mamba_n_heads": 4, "mamba_d_head": 16}
STOCK = {
    "qwen2": {},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3_text": {"sliding_window": 70, "sliding_window_pattern": 2, "query_pre_attn_scalar": 32},
    "gpt_oss": {"sliding_window": 70, "num_local_experts": 2, "num_experts_per_tok": 1},
    "lfm2": {
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 64,
        "block_ff_dim": 64,
        "block_multiple_of": 32,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
        "full_attn_idxs": [1],
    },
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "llama4": {
        "text_config": SIZES
        | {
            "model_type": "llama4_text",
            "num_hidden_layers": 4,
            "attention_bias": False,
            "attention_chunk_size": 70,
            "interleave_moe_layer_step": 8,
            "intermediate_size_mlp": 64,
            "num_experts_per_tok": 1,
            "num_local_experts": 2,
            "rope_scaling": None,
            "use_qk_norm": True,
        }
    },
}
LONGROPE = {
    "original_max_position_embeddings": 110,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16},
}
OWN = {"phi3 window": {"sliding_window": 70}, "phi3 longrope": LONGROPE | {"sliding_window": 70}}
IDS = mx.array(np.random.default_rng(chance.seed()).integers(0, 100, (3, 130)))


def build(name, **changes):
    mx.random.seed(chance.seed())
    model_type = name.split()[0]
    config = SIZES | (STOCK | OWN)[name] | {"model_type": model_type} | changes
    if name in OWN:
        model = own_families()[model_type].build(config)
    else:
        module = importlib.import_module(f"mlx_lm.models.{model_type}")
        model = module.Model(module.ModelArgs.from_dict(config))
    model.update(tree_map(lambda w: mx.array(chance.nudged(2 * w)) if w.ndim == 2 else w, model.parameters()))
    model.eval()
    return model


def setting(bits):
    return Setting((bits,), (bits,), group_size=32, recent=3)


def fed(model, ids, cache, last=(38, 1, 1, 20, 1)):
    """The logits of the last calls, after one for all that comes before them."""
    edges = ids.shape[1] - np.cumsum([0, *last[::-1]])[::-1]
    model(ids[:, : int(edges[0])], cache=cache)
    parts = [model(ids[:, int(a) : int(b)], cache=cache) for a, b in pairwise(edges)]
    return np.array(mx.concatenate(parts, axis=1))


@pytest.mark.parametrize("name", [*STOCK, *OWN])
def test_the_error_is_nothing_in_floats_and_grows_as_bits_fall(name):
    model = build(name)
    expected = fed(model, IDS[:1], make_cache(model))
    floats, fine, coarse = (
        np.abs(fed(model, IDS[:1], make_cache(model, setting(bits))) - expected) for bits in (16, 8, 3)
    )
    assert floats.max() < 1e-4
    if name == "falcon_h1":
        assert {kind(cache) for cache in make_cache(model, setting(3))} == {"CacheList"} and not coarse.any()
    else:
        # Even the finest rounding can send a token to another expert, which moves it as far as any.
        overall = np.median if name == "gpt_oss" else np.max
        assert overall(floats) < overall(fine) < overall(coarse) / 5


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("name", ["qwen2", "gemma3_text", "gpt_oss", "lfm2", "falcon_h1", "phi3 window"])
def test_a_padded_row_gives_what_it_gives_alone(name, bits, same_codes):
    model, padding, chosen = build(name), [0, 7, 50], bits and setting(bits)
    together = fed(model, IDS, make_cache(model, chosen, padding))
    for row, count in enumerate(padding):
        apart = fed(model, IDS[row : row + 1, count:], make_cache(model, chosen))
        np.testing.assert_allclose(together[row], apart[0], atol=1e-4)


def test_a_padded_batch_crosses_longropes_limit():
    model = build("phi3 longrope")
    floats, packed = (fed(model, IDS, make_cache(model, s, [0, 3, 9])) for s in (None, setting(16)))
    np.testing.assert_allclose(packed, floats, atol=1e-4)


@pytest.mark.parametrize("padding", [None, [2, 7, 50]])
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("name", ["gemma3_text", "lfm2", "falcon_h1", "phi3 longrope"])
def test_reordered_rows_go_on_as_their_parents_would(name, bits, padding, same_codes):
    model, rows, chosen = build(name), [2, 2, 0, 1], bits and setting(bits)
    moved, straight = (
        make_cache(model, chosen, p) for p in (padding, padding and [padding[r] for r in rows])
    )
    # A call's tokens are quantized by the next, so it takes two for there to be codes to move.
    fed(model, IDS[:, :100], moved, last=(1,))
    reorder(moved, rows)
    fed(model, IDS[mx.array(rows), :100], straight, last=(1,))
    more = mx.array(np.random.default_rng(chance.seed(1)).integers(0, 100, (4, 20)))
    np.testing.assert_allclose(model(more, cache=moved), model(more, cache=straight), atol=1e-4)


def test_stock_generation_runs_on_these_caches(same_codes):
    model = build("gemma3_text")
    options = {"max_tokens": 8, "prefill_step_size": 50, "sampler": lambda _: mx.array([7])}
    steps = generate_step(IDS[0], model, prompt_cache=make_cache(model, setting(8)), **options)
    generated = np.array([step for _, step in steps])

    def called_directly(chosen):
        ids = mx.array([IDS[0].tolist() + [7] * 7])
        logits = fed(model, ids, make_cache(model, chosen), last=(50, 29, *[1] * 8))
        return log_softmax(logits[0, -8:])

    np.testing.assert_allclose(generated, called_directly(setting(8)), atol=1e-4)
    assert np.abs(generated - called_directly(None)).max() > 1e-3


def test_head_size_96_past_its_window_in_a_batch_takes_a_third_of_the_bytes():
    model = build("phi3 window", head_dim=96, sliding_window=2047, num_hidden_layers=1, num_attention_heads=1)
    ids = mx.array(np.random.default_rng(chance.seed()).integers(0, 100, (2, 2200)))
    cache = make_cache(model, Setting((4,), (4,), dtype="float16"), [0, 30])
    logits = model(ids, cache=cache)
    for _ in range(3):
        logits = model(logits[:, -1:].argmax(-1), cache=cache)
    assert mx.isfinite(logits).all()
    floats = RotatingKVCache(2047)
    for count in (2200, 1):
        floats.update_and_fetch(*[mx.zeros((2, 1, count, 96), mx.float16)] * 2)
    assert floats.nbytes > 3 * cache[0].nbytes


def test_widths_go_to_their_layers_and_must_fit_the_model():
    model = build("qwen2")
    cache = make_cache(model, Setting((8, 3), (2, 16)))
    model(IDS, cache=cache)
    assert [[store.bits for store in layer.stores] for layer in cache] == [[8, 2], [3, 16]]
    with pytest.raises(InputError, match="for 3 layers"):
        make_cache(model, Setting((8, 8, 8), (4, 4, 4)))


def test_chunked_attention_refuses_padding():
    with pytest.raises(InputError, match="one prompt at a time"):
        make_cache(build("llama4"), setting(8), [0, 1])


def alone(model, ids, limit, chosen=None):
    """Greedy tokens on a plain cache."""
    reply, cache = [], make_cache(model, chosen)
    for _ in range(limit):
        new = reply[-1:] or ids
        reply.append(model(mx.array([new]), cache=cache)[0, -1].argmax().item())
    return reply


def calls_of(model, monkeypatch):
    """The shape of the ids in each call from now on."""
    shapes, call = [], type(model).__call__
    monkeypatch.setattr(type(model), "__call__", lambda *a, **k: shapes.append(a[1].shape) or call(*a, **k))
    return shapes


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "lfm2", "falcon_h1", "llama4", *OWN])
def test_prompts_that_share_prefixes_get_their_own_replies(name, monkeypatch):
    model, (document, other, third) = build(name), IDS.tolist()
    monkeypatch.setattr(batch, "MOST_ROWS", 3)
    # The first passes LongRoPE's limit as it goes on, and the next two are past it from the start.
    prompts = [document[:109], document[:100] + other[:15], document[:100] + other[:14] + third[:1]]
    prompts += [document[:100] + third[:3], other[:1], document[:50] + third[:2]]
    limits = [4, 2, 3, 1, 3, 2]
    expected = [alone(model, *pair) for pair in zip(prompts, limits, strict=True)]
    shapes = calls_of(model, monkeypatch)
    assert batch.greedy_replies(model, prompts, limits, ()) == expected
    read = sum(rows * tokens for rows, tokens in shapes)
    assert read < (400 if "longrope" in name else 220) and 1 < max(rows for rows, _ in shapes) <= 3


@pytest.mark.parametrize(
    ("name", "expected"),
    [("qwen2", "PADDED"), ("lfm2", "RAGGED"), ("gemma2", "EQUAL")],
)
def test_a_definition_gets_the_batches_that_it_takes(name, expected):
    assert batching_of(build(name)).name == expected


def test_quantized_rows_get_their_own_replies(same_codes):
    # Nothing is old enough to be quantized until after the prompts, however they are divided into calls.
    model, chosen = build("qwen2"), Setting((2,), (2,), group_size=32, recent=3)
    prompts = [IDS[0, :36].tolist() + rest for rest in ([1], [2, 3], [4])]
    expected = [alone(model, ids, 8, chosen) for ids in prompts]
    assert batch.greedy_replies(model, prompts, [8] * 3, (), chosen) == expected
    assert batch.greedy_replies(model, prompts, [8] * 3, ()) != expected


@pytest.mark.parametrize("bits", [16, 4])
def test_rows_wait_for_room(bits, monkeypatch):
    model, prompts = build("phi3 window", sliding_window=None), [Prompt(ids) for ids in IDS.tolist() * 2]
    prompts = [Prompt([index, *prompt.ids]) for index, prompt in enumerate(prompts)]
    room = room_for(model, setting(bits))
    how = Decoding((), setting(bits), room=room._replace(size=int(2.5 * room.taken_by(135))))
    shapes = calls_of(model, monkeypatch)
    assert len(dict(batch.replies(model, prompts, [4, 1, 4, 2, 4, 3], how))) == 6
    assert max(rows for rows, _ in shapes) == 2 and how.room.size / 2 < how.usage.cache_bytes < how.room.size
    # A row took the place of each that ended, and did not wait for the other.
    assert sum(tokens == 1 for _, tokens in shapes) <= 10


def test_a_prefix_depends_on_its_tokens_its_images_and_its_rope_set():
    ids, pixels = [-1] * 40 + list(range(40)), {"pixel_values": mx.ones(3)}
    prompts = [Prompt([*ids, last], pixels) for last in range(3)]
    prompts += [Prompt([*ids, 0], {"pixel_values": mx.zeros(3)}), Prompt([*ids[:39], 1, -1, 2], pixels)]
    found = dict(shared_prefixes(prompts, [0, 0, 9, 0, 0]))
    assert found[0] == found[1] and found[0][0].length == 80
    assert found[2] == found[3] == found[4] == []
