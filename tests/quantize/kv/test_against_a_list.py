"""Random appends, trims, copies, reorderings, saves and loads, against a plain list of tokens."""

import copy
import random

import mlx.core as mx
import numpy as np
import pytest

from mlx_assay.quantize.kv import Setting, reorder
from mlx_assay.quantize.kv.cache import PackedCache
from mlx_assay.quantize.kv.files import PromptFile, read_file, write_file
from mlx_assay.quantize.kv.files.canonical import fitted, in_floats, tidy
from mlx_assay.quantize.kv.layers import packed_from, tokens_in_order
from tests import chance


def as_array(tokens):
    """Tokens are 0s and 1s, which survive any width, so that the comparison can be exact."""
    return mx.array(np.stack(tokens, axis=2).astype(np.float32))


def assert_holds(cache, tokens, offset):
    cache.settle()
    assert (cache.offset, cache.held) == (offset, len(tokens))
    if tokens:
        keys, values = cache.keys_and_values()
        np.testing.assert_allclose(keys, as_array(tokens), atol=1e-5)
        np.testing.assert_allclose(values, 1 - as_array(tokens), atol=1e-5)


@pytest.mark.parametrize("seed", [chance.seed(own) for own in range(18)])
def test_a_cache_holds_what_a_list_does(seed, tmp_path):
    choose, numbers, path = random.Random(seed), np.random.default_rng(seed), tmp_path / "cache.safetensors"
    widths = [(choose.choice([2, 3, 4, 5, 6, 8, 16]),) for _ in range(2)]
    counts = {name: choose.choice([0, 1, 5, 40]) for name in ("first", "recent", "start")}
    setting, limit = Setting(*widths, group_size=32, **counts), choose.choice([9, 64, 131])
    window, chunk = [(None, None), (limit, None), (None, limit)][seed % 3]
    keep = choose.choice([0, 4]) if window else 0
    cache, tokens, offset, left_behind = PackedCache(setting, window, keep, chunk), [], 0, []

    def saved_and_loaded(layout):
        write_file(path, PromptFile(fitted([tidy(cache)], layout, bits, nearest=False), layout))
        return read_file(path).caches[0]

    for _ in range(40):
        action = choose.choice(["append"] * 4 + ["trim", "copy", "reorder", "save", "exchange", "slide"])
        if action == "append":
            new = list(numbers.integers(0, 2, (choose.choice([1, 1, 2, 31, 70]), 2, 1, 8)))
            cache.append(as_array(new), 1 - as_array(new))
            tokens, offset = tokens + new, offset + len(new)
            if window and len(tokens) > window:
                tokens = tokens[:keep] + tokens[keep - window :]
        elif action == "trim":
            asked = choose.choice([0, 1, 17, 50])
            count = (
                offset if asked >= offset else 0 if window and offset > window else min(asked, len(tokens))
            )
            assert cache.trim(asked) == count
            tokens, offset = tokens[: max(0, len(tokens) - count)], offset - count
        elif action == "copy":
            left_behind.append((cache, tokens, offset))
            cache = copy.deepcopy(cache)
        elif action == "reorder":
            rows = choose.choice([[1, 0], [1, 1]])
            reorder([cache], rows)
            tokens = [token[rows] for token in tokens]
        elif action == "slide":
            cache.maybe_trim_front()
            tokens = tokens[-chunk:] if chunk else tokens
        elif action == "save":
            bits = None
            cache = saved_and_loaded("mlx-assay")
        elif tokens:
            bits = 16
            floats = saved_and_loaded(
                "mlx-lm" if chunk else choose.choice(["mlx-lm", "mlx-lm-0.31", "swift"])
            )
            assert mx.array_equal(floats.keys, tokens_in_order(in_floats(cache))[0])
            cache = packed_from(floats, setting)
        assert_holds(cache, tokens, offset)
    for earlier in left_behind:
        assert_holds(*earlier)
