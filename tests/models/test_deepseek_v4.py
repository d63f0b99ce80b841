"""DeepSeek-V4's compressed keys, which mlx-vlm gets right only in a prefill with a cache."""

from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest
from mlx_vlm import utils

from mlx_assay.convert import convert
from mlx_assay.models import load_model
from mlx_assay.models.registry import family_for
from mlx_assay.upstream.mlx.compiling import uncompiled
from mlx_assay.upstream.mlx_vlm.models import prompt_logits
from mlx_assay.verify import verify
from tests import tiny
from tests.models.heads import save_deepseek_v4

TOKENS = tiny.IDS.shape[1]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_deepseek_v4(tmp_path_factory.mktemp("deepseek_v4") / "source")


@pytest.fixture(scope="module")
def folder(source):
    return convert(source, source.with_name("out")).folder


def errors(source, call, cuts):
    """For each token, from PyTorch's logits, when the prompt is fed in pieces."""
    with uncompiled():
        pieces = [np.array(call(mx.array(tiny.IDS[:, a:b]))) for a, b in pairwise([0, *cuts, TOKENS])]
    return np.abs(np.concatenate(pieces, axis=1) - tiny.torch_logits(source)).max(-1)[0]


def test_a_prompt_with_no_cache_does_not_see_later_tokens(source, folder):
    assert errors(source, load_model(folder), []).max() < 1e-4


@pytest.mark.parametrize("cuts", [range(5, TOKENS), [2, 9, 10]], ids=["tokens", "chunks"])
def test_our_cached_decoding_is_pytorchs(source, folder, cuts):
    model = load_model(folder)
    cache = model.make_cache()
    assert errors(source, lambda ids: model(ids, cache=cache), cuts).max() < 1e-4


def test_mlx_vlm_departs_from_the_first_key_that_it_compresses_while_decoding(source, folder):
    model = utils.load_model(folder)
    cache = model.language_model.make_cache()
    found = errors(
        source, lambda ids: prompt_logits(model, model.language_model, ids, cache, {}), [5, 6, 7, 8]
    )
    assert found[:7].max() < 1e-4 and found[7] > 1e-2


def test_verify_blames_the_runtime_and_names_the_cause(folder, tmp_path):
    (tmp_path / "text.txt").write_text("The ferry leaves at seven, unless fog closes the harbour.")
    report = verify(folder, text=tmp_path / "text.txt")
    assert report.conversion.passed and not report.passed
    assert "compressed key" in report.runtimes["mlx-vlm"].detail
    assert report.runtimes["mlx-assay"].status == "passed"


def test_windows_that_do_not_overlap_have_no_deviation():
    config = {"model_type": "deepseek_v4", "compress_ratios": [0, 128]}
    assert family_for(config).deviations(config) == []
