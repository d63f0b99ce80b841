import importlib
import runpy
import sys

import pytest

from mlx_assay.models import stock
from mlx_assay.models.family import SMALL_ERROR, Deviation, Family
from mlx_assay.models.fixes import Fixes, fixes_for, types_with_fixes
from mlx_assay.models.registry import family_for, own_families
from mlx_assay.upstream.mlx_lm.definitions import model_types
from mlx_assay.upstream.mlx_vlm.definitions import has_vision_definition
from mlx_assay.upstream.source_text import transformers_defaults

SOURCE = """
from mlx_assay.models.fixes import Fixes
from mlx_assay.models.family import SMALL_ERROR, Deviation


def deviations(config):
    if config["hidden_act"] == "gelu":
        yield Deviation("gelu-form", "mlx-lm", "runs GELU's tanh form", tolerance=SMALL_ERROR)


FIXES = Fixes(deviations=deviations, overrides=("activation",))
"""
TEST = """
from mlx_assay.convert import convert
from mlx_assay.verify import verify
from tests import tiny


def test_phis_gelu_is_a_small_error(tmp_path):
    source = tiny.save_model(tmp_path / "source", "phi", hidden_act="gelu")
    report = verify(convert(source, tmp_path / "out").folder)
    assert report.passed
    assert any("GELU's tanh form" in warning for warning in report.warnings)
"""


def test_a_stock_family_with_a_deviation_is_one_file_and_one_test(tmp_path, monkeypatch):
    (tmp_path / "test_phi.py").write_text(TEST)
    test = runpy.run_path(tmp_path / "test_phi.py")["test_phis_gelu_is_a_small_error"]
    with pytest.raises(AssertionError):
        test(tmp_path / "before")

    (tmp_path / "stock").mkdir()
    (tmp_path / "stock" / "phi.py").write_text(SOURCE)
    monkeypatch.setattr(stock, "__path__", [*stock.__path__, str(tmp_path / "stock")])
    importlib.invalidate_caches()
    try:
        test(tmp_path / "after")
    finally:
        sys.modules.pop(f"{stock.__name__}.phi", None)


def test_every_file_is_named_for_a_type_that_exists():
    for name in types_with_fixes():
        assert isinstance(fixes_for(name), Fixes)
        assert name in model_types() or has_vision_definition(name) or transformers_defaults(name), name
        # A family of our own takes only this from such a file.
        assert name not in own_families() or fixes_for(name).without_images


@pytest.mark.parametrize("model_type", ["", "__init__", "gpt2.x", "../fixes", "a" * 5000, "absent"])
def test_a_strange_type_imports_nothing(model_type):
    assert fixes_for(model_type) == Fixes()


def test_a_deviations_figures_are_fields():
    config = {"model_type": "gemma2", "sliding_window": 4096, "max_position_embeddings": 8192}
    (window,) = family_for(config).deviations(config)
    assert (window.id, window.from_tokens, window.tolerance) == ("sliding-window", 4096, None)
    assert str(window) == "mlx-lm ignores this model's sliding window past 4,096 tokens"
    (gelu,) = family_for({"model_type": "gemma"}).deviations({"model_type": "gemma"})
    assert (gelu.from_tokens, gelu.tolerance) == (0, SMALL_ERROR)


def test_a_plain_sentence_is_a_deviation_with_no_figures():
    sentence = "mlx-lm rounds a scale past 16 tokens (a small error)"
    family = Family(("x",), dict, stock_differences=lambda config: [sentence, "Its norm is off"])
    first, second = family.deviations({})
    assert first == Deviation("other", "mlx-lm", sentence.removeprefix("mlx-lm "))
    assert [str(first), str(second)] == [sentence, "mlx-lm differs: Its norm is off"]
