"""What our KV caches assume about mlx-lm's internals. A failure here means that mlx-lm has changed."""

import inspect

import mlx.core as mx
from mlx_lm.models import base, llama
from mlx_lm.models.cache import BatchRotatingKVCache, KVCache, RotatingKVCache

from mlx_assay.upstream.mlx_lm import kv


def feed(cache, *runs):
    """Each token's key and value is its number."""
    for run in runs:
        tokens = mx.array(run, mx.float32).reshape(1, 1, -1, 1)
        cache.update_and_fetch(tokens, tokens)
    return cache


def test_a_stock_model_sends_only_marked_keys_to_our_attention(monkeypatch):
    class Marked(mx.array):
        pass

    class MarkingCache(KVCache):
        def update_and_fetch(self, keys, values):
            return tuple(map(Marked, super().update_and_fetch(keys, values)))

    def attend(*arrays, **options):
        calls.append(options["scale"])
        return mx.fast.scaled_dot_product_attention(*arrays, **options)

    assert llama.scaled_dot_product_attention
    monkeypatch.setattr(llama, "scaled_dot_product_attention", base.scaled_dot_product_attention)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 8}
    model = llama.Model(llama.ModelArgs("llama", num_hidden_layers=1, rms_norm_eps=1e-5, **sizes))
    calls, ids = [], mx.array([[1, 2, 3]])
    kv.patch_attention(model, Marked, attend)
    expected = model(ids, cache=[KVCache()])
    assert not calls
    assert mx.allclose(model(ids, cache=[MarkingCache()]), expected)
    assert calls == [0.25]


def test_the_order_of_attentions_parameters():
    parameters = list(inspect.signature(base.scaled_dot_product_attention).parameters)
    assert parameters == ["queries", "keys", "values", "cache", "scale", "mask", "sinks"]


def test_a_window_is_read_oldest_first():
    turned = feed(RotatingKVCache(4, keep=1), *([n] for n in range(6)))
    overfull = feed(RotatingKVCache(4, keep=1), list(range(6)))
    assert kv.write_index(turned) == 3
    for cache in (turned, overfull):
        assert [side.flatten().tolist() for side in kv.window_in_order(cache)] == [[0, 3, 4, 5]] * 2


def test_a_copy_writes_where_it_is_told_to():
    cache = feed(RotatingKVCache(4), *([n] for n in range(5)))
    copy = kv.stock_copy(cache)
    kv.set_write_index(copy, 3)
    assert feed(copy, [9]).keys.flatten().tolist() == [4, 1, 2, 9]
    assert kv.write_index(cache) == 1


def test_a_batch_is_put_in_order():
    cache = feed(BatchRotatingKVCache(4, [0]), *([n] for n in range(6)))
    kv.unrotate_batch(cache)
    assert cache.keys.flatten().tolist() == [2, 3, 4, 5]
    assert (kv.write_index(cache), kv.columns_seen(cache)) == (4, 6)
