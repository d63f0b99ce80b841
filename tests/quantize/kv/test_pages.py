"""Pages under random appends, forks, reorderings, trims and frees, against a plain cache for each row."""

import copy
import random

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.base import create_causal_mask

from mlx_assay.quantize.kv import Setting, store
from mlx_assay.quantize.kv.attention import attend
from mlx_assay.quantize.kv.cache import PackedCache
from mlx_assay.quantize.kv.paged import runs
from mlx_assay.quantize.kv.paged.cache import PagedCache, paging_for
from mlx_assay.quantize.kv.paged.tables import ABSENT, FLOATS, PACKED, Tables
from tests import chance

SIZE = 8


def empty(setting, window=None):
    return PagedCache(setting, Tables(paging_for(setting, window)))


def plain_attention(queries, keys, values, window, sinks):
    """One sequence, whose queries are for its last tokens."""
    count = queries.shape[2]
    mask = create_causal_mask(count, keys.shape[2] - count, window)
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=0.5, mask=mask, sinks=sinks)


def assert_sound(cache, histories):
    """A slot is shared only by sequences with the same tokens in it, and is held only for such tokens."""
    cache.settle()
    tables, paging = cache.tables, cache.tables.paging
    assert tables.lengths.tolist() == [len(history) for history in histories]
    for kind in (FLOATS, PACKED):
        contents = {}
        for sequence, page in zip(*np.nonzero(tables.slots[kind] != ABSENT), strict=True):
            history, begin = histories[sequence], paging.begins(kind, page)
            assert max(begin, 0) < len(history)
            assert begin + paging.span(kind) > len(history) - (paging.window or len(history))
            own = history[max(begin, 0) : begin + paging.span(kind)]
            page_then, other = contents.setdefault(tables.slots[kind][sequence, page], (page, own))
            assert page_then == page and own[: len(other)] == other[: len(own)]
        assert np.flatnonzero(tables.references(kind)).tolist() == sorted(contents)
        for pool in cache.pools:
            assert all(len(part) <= max(1.5 * len(contents), 1) for part in pool.pages[kind])


@pytest.mark.parametrize("seed", [chance.seed(own) for own in range(12)])
def test_pages_attend_as_plain_caches_do(seed, monkeypatch):
    choose = random.Random(seed)
    # Small limits, so that short sequences are read in several bands and runs.
    for name, limit in (("_RUN_TOKENS", 128), ("_WORTH_SHARING", 32), ("_QUERIES_AT_ONCE", 64)):
        monkeypatch.setattr(runs, name, choose.choice([limit, getattr(runs, name)]))
    monkeypatch.setattr(store, "backend", lambda: ["cpu", "metal", "cuda"][seed % 3])
    widths = [(16, 16), (2, 5), (16, 3), (8, 4)][seed % 4]
    counts = {name: choose.choice([0, 4, 19]) for name in ("first", "recent", "start")}
    window, sinks = [None, 70, None, None, 9][seed % 5], choose.choice([None, mx.array([0.0, 1, 2, 3])])
    cache = empty(Setting(widths[:1], widths[1:], group_size=32, **counts), window)
    # A token is a number, and its key and value are 0s and 1s, which survive any width.
    keys, values = (chance.normal((2, 4000, SIZE), own) > 0 for own in range(2))
    histories, drawn, left_behind = [[]], 0, []

    def of(side, history):
        return side[:, mx.array(history, mx.int32)][None].astype(mx.float32)

    for _ in range(22):
        action = choose.choice(["append"] * 3 + ["select"] * 2 + ["trim", "copy"])
        if action == "select":
            order = choose.choices([*range(len(histories))] * 4 + [ABSENT], k=choose.randint(1, 5))
            histories = [[] if index == ABSENT else histories[index] for index in order]
            cache.select(order, [0] * len(order))
        elif action == "trim":
            cache.select(range(len(histories)), [0] * len(histories))
            asked, longest = choose.choice([1, 17, 50]), max(map(len, histories))
            count = min(asked, longest) if asked >= longest or longest <= (window or longest) else 0
            assert cache.trim(asked) == count
            histories = [history[: max(0, len(history) - count)] for history in histories]
        elif action == "copy":
            left_behind.append((cache, [np.array(array) for array in cache.state]))
            cache = copy.deepcopy(cache)
        else:
            count = choose.choice([1, 1, 3, 30, 70])
            padding = [choose.choice([0, 0, count // 2, count]) for _ in histories[: choose.randint(1, 4)]]
            cache.select(range(len(histories)), padding)
            new = [list(range(drawn + row * count, drawn + (row + 1) * count)) for row in range(len(padding))]
            drawn += count * len(padding)
            for row, pad in enumerate(padding):
                histories[row] = histories[row] + new[row][pad:]
            is_padding = (mx.arange(count) < mx.array(padding)[:, None])[:, None, :, None]
            given = (mx.concatenate([of(side, ids) for ids in new]) for side in (keys, values))
            options = {"scale": 0.5, "mask": cache.make_mask(count), "sinks": sinks}
            fetched = cache.update_and_fetch(*(mx.where(is_padding, mx.nan, side) for side in given))
            queries = chance.normal((len(padding), 4, count, SIZE), drawn)
            # On the pages, and as a model does that attends by itself.
            ways = (attend, mx.fast.scaled_dot_product_attention)
            outputs = mx.stack([way(queries, *fetched, **options) for way in ways], axis=1)
            for row, pad in enumerate(padding):
                if pad < count:
                    own = (of(side, histories[row]) for side in (keys, values))
                    expected = plain_attention(queries[row : row + 1, :, pad:], *own, window, sinks)
                    assert mx.abs(outputs[row, :, :, pad:] - expected).max() < 1e-4
        assert_sound(cache, histories)
    for earlier, arrays in left_behind:
        assert all(map(np.array_equal, arrays, earlier.state))
    cache.select([ABSENT], [0])
    assert_sound(cache, [[]])


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_pages_take_over_a_quantized_caches_codes_and_round_as_it_does(dtype):
    plain = PackedCache(Setting((3,), (8,), rotate_keys=True, dtype=dtype))
    tokens = chance.normal((1, 2, 300, 32), 0)
    plain.append(tokens[:, :, :160], -tokens[:, :, :160])
    plain.settle()
    paged = PagedCache.of(plain)
    for new in mx.split(tokens[:, :, 160:], [1, 130], axis=2):
        mask = mx.where(plain.make_mask(new.shape[2], True), chance.normal((2, 1, 1), 1), -mx.inf)
        expected, found = (cache.attend(new, new, -new, scale=0.2, mask=mask) for cache in (plain, paged))
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert paged.tables.references(PACKED).sum() == 4


@pytest.mark.parametrize("bits", [16, 4])
def test_rows_hold_and_read_their_prefix_once_and_never_whole(bits):
    cache, prefix = empty(Setting((bits,), (bits,))), chance.normal((1, 1, 32768, 128), 0)
    cache.append(prefix, prefix)
    alone = cache.nbytes
    cache.filter(mx.zeros(3, mx.int32))
    for _ in range(2):
        mx.eval(cache.state)
        mx.synchronize()
        before, token = mx.get_active_memory(), chance.normal((3, 1, 1, 128), 1)
        mx.reset_peak_memory()
        mx.eval(attend(token, *cache.update_and_fetch(token, token), scale=0.1))
    assert mx.get_peak_memory() - before < 0.75 * prefix.nbytes and cache.nbytes < 1.1 * alone
    [band] = cache._sides()[0].reading.bands
    assert sum(run.slots.size * cache.tables.paging.span(run.kind) for run in band.runs) < 34000
