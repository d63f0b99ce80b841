from collections import Counter
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.runtimes.layers import last_positions
from mlx_assay.tasks.probes import Probe
from mlx_assay.upstream.mlx.cpu_attention import quick_attention
from mlx_assay.verify.api import paired
from mlx_assay.verify.harness import streamed
from mlx_assay.verify.weights.fit import fit_parameters
from tests import tiny


def test_passes_share_each_load_one_block_is_held_and_the_logits_are_stocks(tmp_path, monkeypatch):
    monkeypatch.setattr(streamed, "_LARGE", 1000)
    source = tiny.save_model(tmp_path / "source", "qwen2", num_hidden_layers=3, tie_word_embeddings=True)
    folder = convert(source, tmp_path / "out", bits=5, rules=["*down_proj=float"]).folder
    reads, held = Counter(), []
    with paired(open_checkpoint(folder), None, None) as pair:
        weights = fit_parameters(pair)
        runner = pair.runner(lambda name: reads.update([name]) or weights[name].array())

    def counting(call):
        if call.path in runner.layout.layers:
            held.append(
                sum(mx.isfinite(layer.mlp.up_proj.weight).all().item() for layer in runner.model.layers)
            )
        return call.run()

    probes = [Probe.of("short", tiny.IDS[0]), Probe.of("long", tiny.IDS[0], keep=5)]
    whole, last = runner.run([partial(runner.forward, probe, counting) for probe in probes])
    assert held == [1] * 6
    assert reads.pop("model.embed_tokens.weight") == 2
    assert set(reads.values()) == {1}
    np.testing.assert_allclose(whole["logits"], tiny.stock_logits(folder)[0], atol=2e-5)
    np.testing.assert_allclose(last["logits"], whole["logits"][-5:], atol=2e-5)


def test_the_earlier_states_that_a_block_was_handed_are_cut_with_its_output():
    """Inkling 2 mixes them in before its head."""
    hidden = mx.arange(24.0).reshape(1, 6, 4)
    states, cache = [hidden, 2 * hidden], [hidden, None]
    output = last_positions(3 * hidden, (hidden, states, cache), tokens=6, keep=2)
    assert mx.array_equal(output + sum(states), 6 * hidden[:, -2:])
    assert cache[0] is hidden


@pytest.mark.parametrize("mask", [None, "causal"])
def test_quick_attention_equals_mlxs(mask):
    q, k, v = (
        2 * mx.random.normal((2, heads, 300, 16), key=mx.random.key(i)) for i, heads in enumerate((6, 2, 2))
    )
    with quick_attention():
        quick = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.3, mask=mask)
    np.testing.assert_allclose(
        quick, mx.fast.scaled_dot_product_attention(q, k, v, scale=0.3, mask=mask), atol=5e-5
    )
