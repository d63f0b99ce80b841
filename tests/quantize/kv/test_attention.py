import copy
import functools

import mlx.core as mx
import numpy as np
import pytest

from mlx_assay.quantize.kv import Setting, store
from mlx_assay.quantize.kv.attention import attend
from mlx_assay.quantize.kv.cache import PackedCache
from mlx_assay.upstream.mlx.cpu_attention import quick_exponentials
from tests import chance

EARLIER = 600


def noise(seed, heads, tokens, size):
    return chance.normal((2, heads, tokens, size), seed)


def filled(*arguments, **fields):
    """No store is written in place, so tests can share the slow work of quantizing."""
    return copy.copy(_filled(*arguments, **fields))


@functools.cache
def _filled(size, bits=(4, 3), tokens=EARLIER, **fields):
    cache = PackedCache(Setting(bits[:1], bits[1:], **fields))
    cache.append(noise(0, 2, tokens, size), noise(1, 2, tokens, size))
    mx.eval(cache.state)
    return cache


def mask_of(name, count):
    queries, keys = np.arange(EARLIER, EARLIER + count)[:, None], np.arange(EARLIER + count)
    random = np.random.default_rng(chance.seed()).normal(size=(2, 4, count, len(keys))).astype(np.float32)
    masks = {
        "window": (keys <= queries) & (queries - keys < 200),
        "boolean": random[:, :1] > 0,
        "additive": np.where(keys <= queries, random, -np.inf),
    }
    return mx.array(masks[name]) if name in masks else name


@pytest.fixture(params=["cpu", "metal", "cuda"])
def product(request, monkeypatch):
    """Each back end has its own way, and all of them can run on any."""
    monkeypatch.setattr(store, "backend", lambda: request.param)


def assert_matches_floats(cache, size, count, **options):
    keys, values = cache.update_and_fetch(noise(2, 2, count, size), noise(3, 2, count, size))
    assert any(side.packed > 500 for side in cache.stores)
    queries, options = noise(4, 4, count, size), options | {"scale": size**-0.5}
    expected = mx.fast.scaled_dot_product_attention(queries, keys, values, **options)
    np.testing.assert_allclose(attend(queries, keys, values, **options), expected, atol=1e-5)
    assert mx.array_equal(queries, noise(4, 4, count, size))


@pytest.mark.parametrize(
    ("size", "mask"), [(64, None), (80, "causal"), (96, "window"), (128, "boolean"), (256, "additive")]
)
def test_it_equals_float_attention_on_the_dequantized_cache(size, mask, product):
    assert_matches_floats(filled(size, rotate_keys=size % 64 != 0), size, 5, mask=mask_of(mask, 5))


@pytest.mark.parametrize("bits", [(2, 8), (5, 6), (6, 5), (8, 2), (16, 4), (3, 16)])
def test_any_widths_with_attention_sinks(bits, product):
    assert_matches_floats(filled(128, bits, group_size=32), 128, 1, sinks=mx.array([0.0, 3, 6, 9]))


@pytest.mark.parametrize("mask", ["causal", "additive"])
def test_many_queries_go_in_blocks(mask):
    assert_matches_floats(filled(64), 64, 300, mask=mask_of(mask, 300))


@pytest.mark.parametrize("rotate_keys", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_an_outlier_channel_costs_the_others_nothing(bits, rotate_keys):
    keys = noise(0, 2, EARLIER, 80) + 100 * (mx.arange(80) == 7)
    cache = PackedCache(Setting((bits,), (bits,), rotate_keys=rotate_keys))
    cache.append(keys, keys)
    cache.settle()
    error = cache.keys_and_values()[0] - keys
    assert 0.5 / 2**bits < error.std() < 2.2 / 2**bits
    assert not error[:, :, :4].any() and not error[:, :, -16:].any()


def test_a_future_token_changes_nothing(product):
    def outputs(last):
        new = noise(2, 2, 100, 64)
        new[:, :, -1] = last
        return filled(64).attend(noise(4, 4, 100, 64), new, new, scale=0.1, mask="causal")

    calm, wild = outputs(0), outputs(1e4)
    assert mx.array_equal(calm[:, :, :-1], wild[:, :, :-1]) and not mx.array_equal(calm, wild)


def test_the_cache_is_never_whole_in_floats(product):
    cache, token = filled(64, tokens=16384), noise(2, 2, 1, 64)
    mx.eval(cache.state)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(attend(token, *cache.update_and_fetch(token, token), scale=0.1))
    keys_in_floats = 2 * 2 * 16384 * 64 * 4
    assert mx.get_peak_memory() - before < keys_in_floats / 4


def test_quantization_starts_after_so_many_tokens():
    cache, token = filled(64, start=EARLIER + 1), noise(2, 2, 1, 64)
    assert cache.nbytes == 2 * noise(0, 2, EARLIER, 64).nbytes
    cache.append(token, token)
    assert cache.nbytes < noise(0, 2, EARLIER, 64).nbytes / 2


def test_kept_tokens_stay_visible_in_a_long_call():
    def outputs(edges):
        cache, results = PackedCache(Setting((16,), (16,)), window=20, keep=3), []
        for part in mx.split(noise(0, 2, 50, 64), edges, axis=2):
            results.append(cache.attend(part, part, part, scale=0.1, mask=cache.make_mask(part.shape[2])))
        return mx.concatenate(results, axis=2)

    np.testing.assert_allclose(outputs([25]), outputs(list(range(1, 50))), atol=1e-5)


@pytest.mark.parametrize("mask", [None, "causal", "window", "boolean", "additive"])
def test_numpys_exponentials_give_what_mlxs_do(mask):
    queries, keys, mask = noise(0, 4, 70, 16), noise(1, 2, EARLIER + 70, 16), mask_of(mask, 70)

    def results():
        attended = mx.fast.scaled_dot_product_attention(queries, keys, -keys, scale=0.5, mask=mask)
        return attended, mx.softmax(40 * keys, axis=-1), mx.sigmoid(40 * keys), mx.tanh(keys)

    with quick_exponentials():
        quick = results()
    for found, expected in zip(quick, results(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
