"""An installation with no C kernels gives the same results, and says once that it is slower."""

import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from mlx_assay import kernels
from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
from mlx_assay.quantize.rtn import NotFinite, quantize
from mlx_assay.quantize.width import AFFINE_BITS, AFFINE_GROUPS, Width
from tests import tiny

NOTICE = "without its C kernels"
WIDTHS = [Width(bits, group) for bits in AFFINE_BITS for group in AFFINE_GROUPS]
WEIGHTS = np.random.default_rng(0).standard_normal((24, 256), np.float32)

pytestmark = pytest.mark.skipif(
    bool(kernels.missing_kernels()), reason="there are no kernels to compare with"
)


@pytest.fixture
def lose_kernels(monkeypatch):
    def forget():
        kernels._import.cache_clear()
        kernels._tell_of_missing.cache_clear()

    def lose():
        for name in ("quantize._affine", "quantize._grids", "models._packed"):
            monkeypatch.setitem(sys.modules, f"mlx_assay.{name}", None)
        forget()

    device = mx.default_device()
    mx.set_default_device(mx.cpu)
    yield lose
    mx.set_default_device(device)
    forget()


@pytest.mark.parametrize("dtype", FLOAT_DTYPES.values(), ids=str)
def test_rounding_gives_the_same_bits_with_one_notice(dtype, lose_kernels, capsys):
    def rounded(width):
        return [(part.dtype, part.shape, part.tobytes()) for part in quantize(WEIGHTS.astype(dtype), width)]

    expected = list(map(rounded, WIDTHS))
    assert NOTICE not in capsys.readouterr().err
    lose_kernels()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(rounded, WIDTHS)) == expected
    assert capsys.readouterr().err.count(NOTICE) == 1
    with pytest.raises(NotFinite):
        quantize(np.full((1, 64), np.nan, dtype), Width(4))


@pytest.mark.parametrize("width", WIDTHS, ids=str)
def test_expansion_gives_the_same_bits_and_products_agree(width, lose_kernels):
    codes, *groups = quantize(WEIGHTS.astype(np.float16), width)
    matrix = [codes, *(part.astype(np.float32) for part in groups)], width.group_size, width.bits
    expected, expanded = np.zeros((2, *WEIGHTS.shape), np.float32)
    kernels.expand_packed(*matrix, expected)
    lose_kernels()
    kernels.expand_packed(*matrix, expanded)
    np.testing.assert_array_equal(expanded, expected)
    product = kernels.multiply_packed(*matrix, WEIGHTS[:3])
    np.testing.assert_allclose(product, WEIGHTS[:3] @ expected.T, rtol=1e-5, atol=1e-4)


def test_the_main_job_gives_the_same_weights_and_text(lose_kernels, tmp_path):
    source = tiny.save_model(tmp_path / "source")

    def job(folder):
        converted = tiny.run("convert", source, "--bits", "4", "-o", folder)
        generated = tiny.run("generate", folder, "--prompt", "Hello", "--max-tokens", "8")
        assert (converted.exit_code, generated.exit_code) == (0, 0)
        weights = [path.read_bytes() for path in sorted(folder.glob("*.safetensors"))]
        return (converted.stderr + generated.stderr).count(NOTICE), weights, generated.stdout

    notices, *expected = job(tmp_path / "with")
    lose_kernels()
    assert (notices, job(tmp_path / "without")) == (0, (1, *expected))
