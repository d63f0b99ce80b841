"""The CPU's products with packed weights, at every number of rows that a batch can have."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_assay.models.cpu_layers import expanded_weight, packed_product
from tests import chance


@pytest.mark.parametrize(("bits", "group_size"), [(2, 32), (3, 64), (4, 128), (5, 32), (6, 64), (8, 128)])
def test_a_product_equals_that_with_the_expanded_weights(bits, group_size):
    # Neither the outputs nor the inputs are a whole number of the kernel's tiles.
    layer = nn.QuantizedLinear(1152, 7, False, group_size, bits)
    for rows in range(1, 15):
        x = chance.normal((rows, 1152), rows)
        np.testing.assert_allclose(
            packed_product(x, layer), mx.matmul(x, expanded_weight(layer).T), atol=1e-4
        )
