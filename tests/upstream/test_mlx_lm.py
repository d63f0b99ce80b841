"""What we read from mlx-lm's source, against what importing it gives."""

import subprocess
import sys

import pytest
from mlx_lm import utils

from mlx_assay.upstream.mlx_lm.definitions import TEXT_HALVES, definition, keys_used, model_types


@pytest.mark.parametrize("model_type", ["qwen3", "mistral", "minimax_m2", "kimi_k2"])
def test_we_find_the_definition_that_mlx_lm_finds(model_type):
    config = {"model_type": model_type}
    assert definition(config).Model is utils._get_classes(config)[0]


def test_the_types_include_its_other_names_and_no_shared_layers():
    assert {*utils.MODEL_REMAPPING, *TEXT_HALVES.values(), "llama"} <= set(model_types())
    assert not {"cache", "base", "switch_layers"} & set(model_types())


def test_keys_are_found_in_a_definition_and_in_those_that_it_borrows_from():
    assert {"rope_scaling", "rope_theta"} <= keys_used({"model_type": "qwen3"})
    assert "sliding_window" not in keys_used({"model_type": "gemma2"})
    assert "rope_theta" in keys_used({"model_type": "smollm3"})


def test_the_stand_in_imports_models_alone_and_the_rest_on_demand():
    program = """
import sys
from mlx_assay.upstream.mlx_lm.startup import defer_mlx_lm_imports
defer_mlx_lm_imports()
import mlx_lm.models.llama
assert "transformers" not in sys.modules
from mlx_lm import load
assert callable(load) and callable(mlx_lm.generate)
for name in mlx_lm.__all__:
    assert name in ("__version__", "convert", "load") or "generate" in name, name
"""
    subprocess.run([sys.executable, "-c", program], check=True)
