"""Calibration under the conditions that PyTorch's MPS back end imposes."""

import pytest
import torch

from mlx_assay.quantize.calibration.matmuls import Interceptor
from mlx_assay.quantize.gptq import Cholesky, round_weights
from mlx_assay.quantize.width import Width
from mlx_assay.upstream.torch_dispatch import TorchDispatchMode, operation_name
from tests import tiny
from tests.devices import tracing

VOCABULARY, HIDDEN = 152_000, 32
NARROW = {"hidden_size": HIDDEN, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow")
    options = {"vocab_size": VOCABULARY, "tie_word_embeddings": True, "num_local_experts": 2}
    return tracing.traced(tiny.save_model(folder, "mixtral", **options, **NARROW), 12)


def test_no_view_or_temporary_outgrows_the_embedding(trace):
    line = max(trace.largest, key=trace.largest.get)
    assert trace.largest[line] == VOCABULARY * HIDDEN, line


def test_nothing_is_float64(trace):
    assert torch.float32 in trace.dtypes and torch.float64 not in trace.dtypes


def test_mps_has_every_operation(trace):
    assert tracing.lacks_mps(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default)
    assert len(trace.operations) > 60
    assert [str(func) for func in trace.operations if tracing.lacks_mps(func)] == []


class OffsetOnACopy(TorchDispatchMode):
    """MPS's `solve_triangular` in PyTorch 2.11: it copies a strided argument, and keeps the view's offset."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if operation_name(func) == "linalg_solve_triangular":
            args = [each if each.is_contiguous() else self._misread(each) for each in args]
        return func(*args, **kwargs or {})

    @staticmethod
    def _misread(view):
        offset = view.storage_offset()
        return torch.cat([view.flatten(), view.new_zeros(offset)])[offset:].view(view.shape)


def test_error_feedback_survives_a_solver_that_misreads_offset_views():
    generator = torch.Generator().manual_seed(0)
    weights, samples = (
        torch.randn(2, 64, 96, generator=generator),
        torch.randn(2, 200, 96, generator=generator),
    )
    samples += samples.roll(1, -1) + samples.roll(40, -1)
    hessian = samples.mT @ samples + torch.eye(96)

    def loss():
        inputs, outputs = Cholesky.of(hessian, 32), Cholesky.of(hessian[:, :64, :64])
        errors = round_weights(weights, inputs, outputs, Width(3, 32), torch.float32).values() - weights
        return float((hessian[:, :64, :64] @ errors @ hessian * errors).sum()), inputs.divide(weights)

    expected, quotient = loss()
    with OffsetOnACopy():
        found, found_quotient = loss()
    assert found == pytest.approx(expected, rel=0.03)
    torch.testing.assert_close(found_quotient, quotient)


def test_nothing_strided_is_sorted(trace):
    sorts = {func for func in trace.operations if operation_name(func) == "sort"}
    assert sorts and not sorts & trace.given_strided


def test_weights_are_told_apart_where_a_pointer_is_only_a_handle(monkeypatch):
    """On MPS, `data_ptr` is a buffer's handle plus an offset, which can equal another buffer's handle."""
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: 4096)
    block = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).requires_grad_(False)
    expected = block(torch.ones(1, 8))
    Interceptor(block)
    torch.testing.assert_close(block(torch.ones(1, 8)), expected, atol=0.02, rtol=0)
