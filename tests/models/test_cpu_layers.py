import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.switch_layers import SwitchGLU

from mlx_assay.models.cpu_layers import tune_for_device
from tests import chance

pytestmark = pytest.mark.skipif(mx.default_device() != mx.cpu, reason="a GPU keeps MLX's own layers")


def assert_unchanged_by_tuning(model, call):
    expected = np.array(call(model))
    np.testing.assert_allclose(np.array(call(tune_for_device(model))), expected, atol=2e-5)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("tokens", [1, 3, 20])
def test_products_equal_mlxs(bits, group_size, tokens):
    mx.random.seed(chance.seed(bits))
    model = nn.Sequential(nn.Linear(256, 128), nn.Embedding(37, 128))
    nn.quantize(model, group_size, bits)
    x = mx.random.normal((2, tokens, 256))
    assert_unchanged_by_tuning(model, lambda model: model.layers[1].as_linear(model.layers[0](x)))


def test_a_weight_larger_than_one_expansion():
    mx.random.seed(chance.seed())
    model = nn.Sequential(nn.Linear(128, 9000).to_quantized())
    x = chance.normal((8, 128))
    assert_unchanged_by_tuning(model, lambda model: model(x))


@pytest.mark.parametrize("tokens", [1, 5, 50])
@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
def test_experts_equal_mlxs_sorted_or_not(tokens, mode):
    mx.random.seed(chance.seed())
    model = SwitchGLU(64, 96, 4, bias=True)
    model.up_proj.bias = mx.random.normal((4, 96))
    nn.quantize(model, 32, 4, mode=mode)
    x, experts = mx.random.normal((2, tokens, 64)), mx.random.randint(0, 4, (2, tokens, 2))
    assert_unchanged_by_tuning(model, lambda model: model(x, experts))


def test_weights_stay_packed():
    model = tune_for_device(nn.Sequential(nn.Linear(64, 64).to_quantized()))
    assert model.layers[0].weight.dtype == mx.uint32
