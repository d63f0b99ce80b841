"""Fails when MLX changes what upstream/mlx/ and upstream/blas.py rely on."""

import ctypes
import sys
from importlib.util import find_spec

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_assay.upstream.blas import half_the_blas_threads
from mlx_assay.upstream.mlx import cpu_attention
from mlx_assay.upstream.mlx.tracing import graph_events


def test_a_graph_is_described_by_names_and_arguments():
    def function(x):
        mx.eval(x)
        return mx.contiguous(mx.concatenate(mx.split(x, [1], axis=1)[::-1], axis=1)[:1])

    before = mx.eval, mx.contiguous
    events = graph_events(function, [mx.zeros((2, 4))])
    assert (mx.eval, mx.contiguous) == before
    ((_, shape, dtype),) = next(event["inputs"] for event in events if event["type"] == "inputs")
    assert (shape, dtype) == ((2, 4), mx.float32)
    steps = {event["name"]: event["arguments"] for event in events if event["type"] == "primitive"}
    assert list(steps) == ["Split", "Concatenate", "Slice"]
    assert (list(steps["Split"][0]), steps["Split"][1], steps["Concatenate"][0]) == ([1], 1, 1)
    assert list(map(list, steps["Slice"])) == [[0, 0], [1, 4], [1, 1]]


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="the patch is for CPUs")
def test_layers_look_attention_up_where_we_patch_it(monkeypatch):
    calls, attend = [], cpu_attention._attend
    monkeypatch.setattr(cpu_attention, "_attend", lambda *a, **k: calls.append(1) or attend(*a, **k))
    layer, x = nn.MultiHeadAttention(16, 2), mx.random.normal((1, 256, 16), key=mx.random.key(0))
    with cpu_attention.quick_attention():
        patched = layer(x, x, x)
    np.testing.assert_allclose(patched, layer(x, x, x), atol=1e-5)
    assert calls == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="only the Linux wheel has the reference BLAS")
def test_the_blas_symbols_are_where_we_forward_them():
    def address(library):
        return ctypes.cast(library.cblas_sgemm, ctypes.c_void_p).value

    folder = find_spec("scipy_openblas32").submodule_search_locations[0]
    assert ctypes.CDLL(f"{folder}/lib/libscipy_openblas.so").scipy_cblas_sgemm
    assert address(ctypes.CDLL(mx.__file__)), "MLX no longer links a cblas_sgemm"
    ours = ctypes.CDLL(find_spec("mlx_assay.upstream._cblas").origin)
    assert address(ctypes.CDLL(None)) == address(ours)


@pytest.mark.skipif(sys.platform != "linux", reason="only the Linux wheel has the reference BLAS")
def test_products_beside_another_process_take_half_of_the_threads():
    folder = find_spec("scipy_openblas32").submodule_search_locations[0]

    def threads():
        mx.eval(mx.matmul(mx.ones((64, 64)), mx.ones((64, 64)), stream=mx.cpu))
        return ctypes.CDLL(f"{folder}/lib/libscipy_openblas.so").scipy_openblas_get_num_threads()

    alone = threads()
    with half_the_blas_threads():
        with half_the_blas_threads():
            pass
        assert threads() == max(1, alone // 2)
    assert threads() == alone
