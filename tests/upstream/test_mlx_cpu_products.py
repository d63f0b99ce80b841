"""The quick CPU kernels round as MLX's own do."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_assay.upstream.mlx.cpu_attention import quick_attention
from mlx_assay.upstream.mlx.cpu_products import quick_products

pytestmark = pytest.mark.skipif(mx.default_device() != mx.cpu, reason="They are for a CPU.")
narrow = pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)


def drawn(*shape, dtype, scale=1):
    return mx.array(np.random.default_rng(sum(shape)).normal(0, scale, shape)).astype(dtype)


def assert_same_rounding(got, wanted, share=0.97):
    """The order of a float32 sum can tip a few results to the neighbouring value."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert (got == wanted).mean().item() > share
    assert mx.abs(got - wanted).max().item() <= 0.02 * mx.abs(wanted).max().item()


@narrow
def test_float_products_and_sigmoid_equal_mlxs(dtype, monkeypatch):
    monkeypatch.setattr("mlx_assay.upstream.mlx.cpu_products._CHUNK_ELEMENTS", 1024)
    x, w, bias = drawn(2, 9, 64, dtype=dtype), drawn(200, 64, dtype=dtype), drawn(200, dtype=dtype)

    def results():
        return [x @ w.T, x @ x.swapaxes(1, 2), mx.sigmoid(8 * x.swapaxes(0, 2))]

    with quick_products():
        quick, added = results(), mx.addmm(bias, x, w.T)
    for got, wanted in zip(quick, results(), strict=True):
        assert_same_rounding(got, wanted)
    assert mx.array_equal(quick[-1], results()[-1])
    assert_same_rounding(added, mx.addmm(bias.astype(mx.float32), x.astype(mx.float32), w.T).astype(dtype))


@narrow
@pytest.mark.parametrize(("mode", "bits"), [("affine", 3), ("affine", 8), ("mxfp4", 4)])
def test_quantized_and_routed_products_are_mlxs_float32_ones_rounded_once(dtype, mode, bits):
    x, w = drawn(2, 5, 1, 1, 64, dtype=dtype), drawn(4, 48, 64, dtype=dtype)
    experts = mx.array(np.random.default_rng(0).integers(4, size=(2, 5, 2)))
    width = {"group_size": 32, "bits": bits, "mode": mode}

    def results(cast):
        packed = [cast(part) if part.dtype == dtype else part for part in mx.quantize(w, **width)]
        return [
            mx.quantized_matmul(cast(x), *(part[0] for part in packed), **width),
            mx.gather_qmm(cast(x), *packed, rhs_indices=experts, **width),
            mx.gather_mm(cast(x), cast(w).swapaxes(1, 2), rhs_indices=experts),
        ]

    with quick_products():
        quick = results(lambda value: value)
    for got, wanted in zip(quick, results(lambda value: value.astype(mx.float32)), strict=True):
        assert_same_rounding(got, wanted.astype(dtype))


@narrow
def test_attention_loses_to_rounded_scores_what_mlxs_does(dtype):
    q, k, v = (
        drawn(1, heads, 256, size, dtype=dtype, scale=6) for heads, size in ((2, 24), (1, 24), (1, 24))
    )
    with quick_attention():
        quick = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.2, mask="causal")
    assert_same_rounding(quick, mx.fast.scaled_dot_product_attention(q, k, v, scale=0.2, mask="causal"), 0.95)
    wide = mx.fast.scaled_dot_product_attention(
        *(x.astype(mx.float32) for x in (q, k, v)), scale=0.2, mask="causal"
    )
    assert (quick == wide.astype(dtype)).mean().item() < 0.8
