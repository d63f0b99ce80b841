import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.quantize.calibration.rounding import Feedback, round_weights
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.calibration.workspace import Workspace, kept_tensors
from mlx_assay.quantize.width import AFFINE_BITS, Width


def correlated(stack, size, seed):
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.randn(stack, size, size, generator=generator) * torch.logspace(0, -2, size)
    return mixing @ mixing.mT + 1e-3 * torch.eye(size)


def weights(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_feedback_divides_by_its_matrix():
    matrix, rows = correlated(2, 48, 1), weights(2, 5, 48)
    assert torch.allclose(Feedback.of(matrix).divide(rows) @ matrix, rows, atol=0.02)


def test_each_side_lowers_the_loss():
    source, inputs, outputs = weights(2, 64, 192), correlated(2, 192, 1), correlated(2, 64, 2)

    def loss(by_columns, by_rows):
        rounded = round_weights(source, Feedback.of(by_columns), by_rows, Width(4), torch.bfloat16)
        errors = rounded.values() - source
        return ((outputs @ errors) * (errors @ inputs)).sum()

    assert loss(inputs, None) < 0.4 * loss(torch.eye(192).repeat(2, 1, 1), None)
    assert loss(inputs, Feedback.of(outputs)) < 0.6 * loss(inputs, None)


def test_constant_groups_are_exact():
    source = torch.cat([torch.zeros(1, 3, 64), torch.full((1, 3, 64), 0.5)], -1)
    rounded = round_weights(source, Feedback.of(correlated(1, 128, 1)), None, Width(3), torch.float16)
    assert torch.equal(rounded.values(), source)


@pytest.mark.parametrize("bits", AFFINE_BITS)
def test_mlx_reads_back_the_values_that_were_chosen(bits, tmp_path):
    source, width = weights(2, 6, 96), Width(bits, 32)
    rounded = round_weights(source, Feedback.of(correlated(2, 96, 1)), None, width, torch.bfloat16)
    target = Target("w.weight", LazyTensor.of(source.numpy()), width, torch.bfloat16)
    Workspace(tmp_path, source.device).keep(target, [rounded])
    codes, scales, biases = (
        mx.array(kept_tensors(tmp_path)[f"w.{part}"].read()) for part in ("weight", "scales", "biases")
    )
    stored = (part.astype(mx.bfloat16).astype(mx.float32) for part in (scales, biases))
    values = mx.dequantize(codes, *stored, group_size=32, bits=bits)
    np.testing.assert_allclose(values, rounded.values(), atol=1e-6)
