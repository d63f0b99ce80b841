from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.errors import InputError
from mlx_assay.models.mapping import map_tensors

ARRAYS = {
    name: np.random.default_rng(seed).standard_normal((4, 6, 8), np.float32)
    for seed, name in enumerate("abc")
}
STREAMED = {
    "renamed": lambda w: w["a"],
    "stacked": lambda w: mx.stack([w["c"], w["a"], w["b"]]),
    "joined in the middle": lambda w: mx.concatenate([w["a"], w["b"]], axis=-2),
    "split": lambda w: mx.split(w["a"], 3, axis=1)[1],
    "sliced": lambda w: w["b"][:, 2:5],
    "indexed": lambda w: w["b"][3],
    "stacked, then split": lambda w: mx.split(mx.stack([w["a"], w["b"]]), 2, axis=2)[1].reshape(-1, 8),
    "made contiguous": lambda w: mx.contiguous(w["a"][1:]),
}
COMPUTED = {
    "transposed": lambda w: w["a"].swapaxes(1, 2),
    "shifted": lambda w: w["a"] + 1,
    "strided": lambda w: w["a"][:, ::2],
    "reversed": lambda w: w["a"][::-1],
    "sliced twice": lambda w: w["a"][1:, 2:],
    "multiplied": lambda w: w["a"] * w["c"],
    "cast": lambda w: w["a"].astype(mx.float16),
    "constant": lambda w: mx.ones((3, 2)),
}


def mapped(operation, read=lambda name: None):
    def lazy(name):
        def read_flat(start, stop):
            read(name)
            return ARRAYS[name].reshape(-1)[start:stop]

        return LazyTensor(ARRAYS[name].shape, ARRAYS[name].dtype, read_flat)

    model = SimpleNamespace(sanitize=lambda weights: {"out": operation(weights)})
    return map_tensors({name: lazy(name) for name in ARRAYS}, model)["out"]


@pytest.mark.parametrize("name", STREAMED | COMPUTED)
def test_any_range_of_an_output_is_what_sanitize_computes(name):
    operation = (STREAMED | COMPUTED)[name]
    expected = np.array(operation({key: mx.array(array) for key, array in ARRAYS.items()}))
    tensor = mapped(operation)
    assert tensor.dtype == expected.dtype
    np.testing.assert_array_equal(tensor.read(), expected)
    start, stop = expected.size // 3, expected.size - 1
    np.testing.assert_array_equal(tensor.read_flat(start, stop), expected.reshape(-1)[start:stop])


@pytest.mark.parametrize("name", [name for name in STREAMED if name != "indexed"])
def test_rearranged_rows_are_streamed(name):
    assert mapped(STREAMED[name]).spans


def test_only_the_sources_of_a_range_are_read():
    read = []
    stacked, product = mapped(STREAMED["stacked"], read.append), mapped(COMPUTED["multiplied"], read.append)
    assert read == []
    stacked.read_flat(192, 200)
    assert read == ["a"]
    product.read()
    assert read == ["a", "a", "c"]


def test_a_tensor_that_sanitize_misses_is_named():
    with pytest.raises(InputError, match="lacks the tensor 'd'"):
        mapped(lambda weights: weights["d"])
