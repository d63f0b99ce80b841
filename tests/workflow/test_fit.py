import json
from pathlib import Path

import mlx.core as mx
import pytest
import torch
from mlx.utils import tree_flatten

from mlx_assay.convert import convert
from mlx_assay.runtimes.memory import GIB, parse_memory, room_on
from tests import tiny
from tests.models.every_family import save_family


def stock_bytes(folder, tokens):
    """The weights and the cache, once stock mlx-lm has generated up to so many tokens."""
    from mlx_lm.generate import generate_step
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)
    cache = make_prompt_cache(model)
    list(
        generate_step(
            mx.arange(tokens - 3) % 99, model, max_tokens=2, prompt_cache=cache, prefill_step_size=256
        )
    )
    return sum(value.nbytes for _, value in tree_flatten(model.parameters())), sum(
        each.nbytes for each in cache
    )


def inspected(*flags):
    result = tiny.run("inspect", *flags, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mamba2", "qwen3_next", "deepseek_v3"])
def test_the_memory_is_that_of_stock_mlx_lm(family):
    source, tokens = Path("source"), 512
    save_family(source, family, max_position_embeddings=1024)
    weights, cache = stock_bytes(convert(source, "out", context=tokens).folder, tokens)
    plan = inspected(source, "--context", tokens)
    assert (plan["context_tokens"], plan["memory_bytes"]) == (tokens, weights + cache)


@pytest.mark.parametrize("typed", ["16GB", "16 gb", "16G", "16GiB", "16", 16])
def test_a_macs_gigabytes_are_binary(typed):
    assert parse_memory(typed) == 16 * GIB


def test_fit_leaves_room_for_the_cache_and_keeps_floats_that_fit():
    source = tiny.save_model(Path("source"), dtype=torch.bfloat16)
    Path("few.txt").write_text("Ten green bottles stood along the harbour wall. " * 8)
    room, sizes = room_on(1 << 20), {}
    for tokens in (256, 512):
        made = convert(source, f"out-{tokens}", fit="1MB", context=tokens, calibration="few.txt")
        sizes[tokens] = made.bytes
        assert 0.95 * room < made.bytes + tokens * 2 * 2 * 2 * 32 * 2 <= room
    assert sizes[512] < sizes[256]
    plan = inspected(source, "--fit", "8GB")
    assert plan["bits_per_weight"] == 16
    assert plan["macs"][0] == {"memory_gb": 8, "fits": True, "longest_context": 2048}
    assert "It fits a Mac with 8 GB or more, up to 2,048 tokens" in tiny.run("inspect", source).output
