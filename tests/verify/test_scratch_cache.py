"""An mlx-vlm model runs each prompt with a cache, which must neither pile up nor change a repeated call."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_assay.convert import convert
from mlx_assay.runtimes import mlx_vlm
from mlx_assay.runtimes.layers import run_sweep
from mlx_assay.runtimes.messages import Open, Sweep
from mlx_assay.tasks.probes import Probe
from mlx_assay.upstream.mlx_vlm import models, scratch
from mlx_assay.verify import api
from mlx_assay.verify.weights.links import find_links
from tests import tiny
from tests.models.vision import others

PROBE = Probe.of("short", tiny.IDS[0])


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("scratch")
    folder = convert(others.save(root / "source", "llava"), root / "out").folder
    with api.paired(api.open_folder(folder), None, None) as pair:
        yield pair


@pytest.fixture
def caches(monkeypatch):
    """Every layer's cache that a prompt gets during the test."""
    made = []

    def noting(language):
        made.extend(cache := scratch.scratch_cache(language))
        return cache

    monkeypatch.setattr(models, "scratch_cache", noting)
    return made


def assert_used_and_freed(caches):
    assert {cache.offset for cache in caches} == {len(PROBE.ids)}
    assert all(mx.isnan(cache.keys).all() and mx.isnan(cache.values).all() for cache in caches)


def test_our_run_keeps_no_layers_keys(pair, caches):
    twin = pair.twin()
    [outputs] = twin.run([lambda: twin.forward(PROBE)])
    assert np.isfinite(outputs["logits"]).all()
    assert_used_and_freed(caches)


def test_the_stock_run_keeps_no_layers_keys(pair, caches):
    folder, _ = mlx_vlm.open_folder(Open(pair.folder.source.path("config.json").parent, "cpu", None), False)
    answers = {}
    run_sweep(folder, Sweep([(PROBE.inputs, 0)]), answers.__setitem__, lambda _: None)
    assert np.isfinite(answers[0]).all()
    assert_used_and_freed(caches)


def test_a_block_that_is_tried_many_times_sees_the_prompt_once(pair, caches):
    links = find_links(pair, [PROBE])[pair.layout.layers[0]]
    assert "input_layernorm" in [link.writer for link in links]
    assert_used_and_freed(caches)
