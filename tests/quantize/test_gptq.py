import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.kernels import missing_kernels
from mlx_assay.quantize import grids
from mlx_assay.quantize.admm import Spectrum, refine
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.calibration.workspace import Workspace, kept_tensors
from mlx_assay.quantize.gptq import Cholesky, round_weights
from mlx_assay.quantize.width import AFFINE_BITS, Width
from tests import chance


def correlated(stack, size, seed):
    generator = torch.Generator().manual_seed(chance.seed(seed))
    mixing = torch.randn(stack, size, size, generator=generator) * torch.logspace(0, -2, size)
    return mixing @ mixing.mT + 1e-3 * torch.eye(size)


def weights(*shape):
    generator = torch.Generator().manual_seed(chance.seed())
    return torch.from_numpy(chance.nudged(torch.randn(shape, generator=generator)))


def test_feedback_divides_by_its_matrix():
    matrix, rows = correlated(2, 48, 1), weights(2, 5, 48)
    assert torch.allclose(Cholesky.of(matrix).divide(rows) @ matrix, rows, atol=0.02)


def test_each_side_lowers_the_loss():
    source, inputs, outputs = weights(2, 64, 192), correlated(2, 192, 1), correlated(2, 64, 2)

    def loss(by_columns, by_rows):
        rounded = round_weights(source, Cholesky.of(by_columns, 64), by_rows, Width(4), torch.bfloat16)
        errors = rounded.values() - source
        return ((outputs @ errors) * (errors @ inputs)).sum()

    assert loss(inputs, None) < 0.4 * loss(torch.eye(192).repeat(2, 1, 1), None)
    assert loss(inputs, Cholesky.of(outputs)) < 0.6 * loss(inputs, None)


@pytest.mark.parametrize("bits", AFFINE_BITS)
def test_a_searched_grid_beats_the_one_that_mlx_takes(bits):
    source = weights(1, 1500, 128).bfloat16().float()
    even = Cholesky.of(torch.eye(128)[None], 64)
    ours = round_weights(source, even, None, Width(bits), torch.bfloat16).values()
    codes, *grid = mx.quantize(mx.array(source.numpy()).astype(mx.bfloat16), bits=bits)
    theirs = np.array(mx.dequantize(codes, *(part.astype(mx.float32) for part in grid), bits=bits))
    assert (ours - source).square().sum() < 0.87 * np.square(theirs - source.numpy()).sum()


def test_a_column_that_outweighs_its_group_gets_a_level():
    source, moments = weights(1, 200, 128), torch.eye(128)[None]
    moments[0, 70, 70] = 1e4
    errors = round_weights(source, Cholesky.of(moments, 64), None, Width(4), torch.float16).values() - source
    assert errors[..., 70].std() < 0.02 * errors.std()
    assert errors.std() < 0.1


@pytest.mark.skipif(bool(missing_kernels()), reason="there is no kernel to compare with")
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(Width(2, 32), torch.float32), (Width(4), torch.bfloat16), (Width(8, 128), torch.float16)],
)
def test_the_kernel_loses_what_pytorch_does_on_any_number_of_threads(width, dtype, monkeypatch):
    source, inputs = weights(2, 150, 128), correlated(2, 128, 1) + torch.eye(128)
    source[0, 0], source[0, 1, 5] = 0.25, 40

    def rounded():
        return round_weights(source, Cholesky.of(inputs, width.group_size), None, width, dtype)

    def loss(result):
        errors = result.values() - source
        return float((errors @ inputs * errors).sum())

    alone = rounded()
    monkeypatch.setattr(grids, "_THREAD_WORK", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert all(map(torch.equal, alone, rounded()))
    monkeypatch.setattr(grids, "load_kernel", lambda name: None)
    fallback = rounded()
    assert loss(alone) == pytest.approx(loss(fallback), rel=0.02)
    assert (alone.codes == fallback.codes).float().mean() > 0.8
    assert torch.equal(fallback.values()[0, 0], source[0, 0])


def test_constant_groups_are_exact():
    source = torch.cat([torch.zeros(1, 3, 64), torch.full((1, 3, 64), 0.5)], -1)
    rounded = round_weights(source, Cholesky.of(correlated(1, 128, 1), 64), None, Width(3), torch.float16)
    assert torch.equal(rounded.values(), source)


@pytest.mark.parametrize("bits", AFFINE_BITS)
def test_mlx_reads_back_the_values_that_were_chosen(bits, tmp_path):
    source, width = weights(2, 6, 96), Width(bits, 32)
    rounded = round_weights(source, Cholesky.of(correlated(2, 96, 1), 32), None, width, torch.bfloat16)
    target = Target("w.weight", LazyTensor.of(source.numpy()), width, torch.bfloat16)
    Workspace(tmp_path, source.device).keep(target, [rounded])
    codes, scales, biases = (
        mx.array(kept_tensors(tmp_path)[f"w.{part}"].read()) for part in ("weight", "scales", "biases")
    )
    stored = (part.astype(mx.bfloat16).astype(mx.float32) for part in (scales, biases))
    values = mx.dequantize(codes, *stored, group_size=32, bits=bits)
    np.testing.assert_allclose(values, rounded.values(), atol=1e-6)


def test_a_spectrum_is_its_matrix_up_to_a_factor(monkeypatch):
    monkeypatch.setattr("mlx_assay.quantize.admm.narrowed", lambda values: values)
    matrix = correlated(2, 96, 1) + 0.1 * torch.eye(96)
    units, values, vectors = Spectrum.of(Cholesky.of(matrix, 32))
    rebuilt = units[..., None] * (vectors * values[:, None] @ vectors.mT) * units[:, None]
    torch.testing.assert_close(rebuilt / rebuilt[:, :1, :1], matrix / matrix[:, :1, :1], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(values.log().mean(-1), torch.zeros(2), atol=1e-3, rtol=0)


def before_and_after_admm(source, inputs, outputs, width, dtype, steps):
    factors = Cholesky.of(inputs, width.group_size), None if outputs is None else Cholesky.of(outputs)
    start = round_weights(source, *factors, width, dtype)
    spectra = (each and Spectrum.of(each) for each in factors)
    return start, refine(source, start, *spectra, width, dtype, steps)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [(Width(2, 32), torch.float32), (Width(3), torch.bfloat16), (Width(4, 128), torch.float16)],
)
@pytest.mark.parametrize("runs", [0, 2])
def test_admm_loses_less_than_gptq_on_grids_that_mlx_can_store(width, dtype, runs, monkeypatch):
    # As with a large weight, the rows are taken a part at a time.
    monkeypatch.setattr("mlx_assay.quantize.calibration.target._SLAB", 2 * 32 * 256)
    source, inputs = weights(2, 64, 256), correlated(2, 256, 1) + 5 * torch.eye(256)
    outputs = correlated(2 * runs, 32, 2) + torch.eye(32) if runs else None
    start, refined = before_and_after_admm(source, inputs, outputs, width, dtype, 100)

    def loss(result):
        errors = result.values() - source
        pulled = errors @ inputs
        return (errors * (outputs @ pulled.view(4, 32, -1) if runs else pulled).view_as(errors)).sum((1, 2))

    assert (loss(refined) < 0.96 * loss(start)).all()
    assert refined.codes.dtype == torch.uint8 and refined.codes.max() == 2**width.bits - 1
    assert all(torch.equal(part, part.to(dtype).float()) for part in refined[1:])


def test_rows_that_admm_cannot_better_keep_their_codes():
    source, inputs = weights(1, 64, 128), correlated(1, 128, 1)
    source[0, 0], source[0, 1, :64], source[0, 2, 5] = 0, 0.5, 3e4
    # With so few steps the codes do not settle.
    start, refined = before_and_after_admm(source, inputs, None, Width(3), torch.float16, 1)
    errors = torch.cat([start.values(), refined.values()]) - source
    before, after = (errors @ inputs * errors).sum(-1)
    assert (after <= 1.02 * before).all() and (after == before).sum() > 8
    assert not refined.values()[0, 0].any()
