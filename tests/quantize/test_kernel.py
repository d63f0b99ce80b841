import itertools

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_assay.checkpoint.arrays import to_mlx, to_numpy
from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
from mlx_assay.quantize.rtn import NotFinite, quantize
from mlx_assay.quantize.width import AFFINE_BITS, AFFINE_GROUPS, FLOAT_MODES, Width

DTYPES = list(FLOAT_DTYPES.values())
WIDTHS = [Width(bits, group) for bits, group in itertools.product(AFFINE_BITS, AFFINE_GROUPS)]


def assert_same_bits(weights, width):
    expected = mx.quantize(to_mlx(weights), width.group_size, width.bits, mode=width.mode)
    parts = quantize(weights, width)
    assert [(part.shape, part.dtype) for part in parts] == [
        (part.shape, part.dtype) for part in width.stored("m", weights.shape, weights.dtype)
    ]
    for ours, theirs in zip(parts, expected, strict=True):
        assert ours.tobytes() == to_numpy(theirs).tobytes()


def awkward_rows(dtype):
    limits = ml_dtypes.finfo(dtype)
    largest, tiniest = float(limits.max), float(limits.smallest_subnormal)
    rng = np.random.default_rng(0)
    noise = rng.uniform(-1, 1, 128)
    constants = [0.0, -0.0, 1.0, -0.37, 1e-8, tiniest, largest, -largest]
    rows = [np.full(128, constant) for constant in constants]
    rows += [noise * size for size in (largest, largest / 3, tiniest * 40, float(limits.tiny), 1e-7, 1e-5)]
    rows += [np.abs(noise), -np.abs(noise), 1000 + noise, np.sign(noise), noise * 0.0]
    rows += [np.where(np.arange(128) % 32 == 5, 6e4, noise), np.arange(128) / 2, np.arange(128) % 31 - 15.0]
    return np.array(rows).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", WIDTHS, ids=str)
def test_zero_constant_and_extreme_groups_match_mlx(width, dtype):
    assert_same_bits(awkward_rows(dtype), width)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    width=st.sampled_from(WIDTHS),
    dtype=st.sampled_from(DTYPES),
    rows=st.integers(1, 40),
    seed=st.integers(0, 2**32),
    exponent=st.integers(-26, 12),
    offset=st.sampled_from([0, 0.5, -3]),
)
def test_random_weights_match_mlx(width, dtype, rows, seed, exponent, offset):
    weights = (np.random.default_rng(seed).standard_normal((rows, 384)) + offset) * 2.0**exponent
    assert_same_bits(weights.astype(dtype), width)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", WIDTHS, ids=str)
def test_arbitrary_finite_bit_patterns_match_mlx(width, dtype):
    weights = np.random.default_rng(1).integers(0, 256, (64, 128 * dtype.itemsize), np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        weights[~np.isfinite(weights)] = 0
    assert_same_bits(weights, width)


def test_unaligned_weights_match_mlx():
    weights = awkward_rows(np.dtype("float32"))
    unaligned = np.frombuffer(b"\0" + weights.tobytes(), np.uint8, offset=1).view(np.float32)
    ours = quantize(unaligned.reshape(weights.shape), Width(4))
    assert ours[0].tobytes() == to_numpy(mx.quantize(to_mlx(weights))[0]).tobytes()


@pytest.mark.parametrize("mode", FLOAT_MODES)
def test_float_modes_match_mlx(mode):
    weights = np.random.default_rng(2).standard_normal((8, 128)).astype(ml_dtypes.bfloat16)
    assert_same_bits(weights, Width(*FLOAT_MODES[mode], mode))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("width", [Width(4), Width(4, 32, "mxfp4")], ids=str)
def test_a_weight_that_is_not_finite_is_noticed(width, bad, dtype):
    weights = np.ones((50, 128), dtype)
    weights[37, 70] = bad
    with pytest.raises(NotFinite):
        quantize(weights, width)
