"""Forecast how long a calibration takes, from its operations and a quick measure of the device."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mlx_assay.models.family import block_number
from mlx_assay.quantize.calibration.effort import Effort
from mlx_assay.quantize.calibration.matmuls import narrowed
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.calibration.text import WINDOW
from mlx_assay.quantize.gptq import Cholesky, round_weights
from mlx_assay.quantize.hessian import MAX_CHUNK
from mlx_assay.quantize.width import Width

# In forward passes of the blocks: one pass with its Hessians, the two forward passes, and the backward one.
_ONE_PASS, _FORWARD, _BACKWARD = 1.6, 3.7, 2.6
# A measurement of both Kronecker factors.
_MEASURING = 5.0
# Products take this share of a pass. Attention, activations and copies take the rest.
_PRODUCT_SHARE = 0.65
# Reading, factoring and storing a weight, as a multiple of rounding it: with one pass, and with three.
_HANDLING = 2.5, 4.0
# A step of ADMM takes four products, and its other work lasts as long as this many of their operations.
_STEP_OPERATIONS = 2000
# An eigendecomposition, in operations of a product for each cubed dimension.
_DECOMPOSING = 20
_PROBE = 512


def expected_seconds(
    targets: Sequence[Target], tokens: int, routed: int | None, effort: Effort, device: torch.device
) -> float:
    """`routed` is the number of experts that a token goes to."""
    weights = torch.randn(1, _PROBE, _PROBE, generator=torch.Generator().manual_seed(0)).to(device)
    rows = narrowed(weights[0].repeat(2 if device.type == "cpu" else 64, 1))
    per_operation = _seconds(lambda: rows @ rows[:_PROBE].T) / (2 * rows.numel() * _PROBE)
    even = Cholesky.of(torch.eye(_PROBE, device=device)[None], 64)
    per_weight = _seconds(lambda: round_weights(weights, even, None, Width(4), torch.bfloat16, effort).scales)
    is_thorough = bool(effort.backward_share)
    per_weight *= _HANDLING[is_thorough] / _PROBE**2
    passes = _FORWARD + _BACKWARD * effort.backward_share if is_thorough else _ONE_PASS
    # A basis is measured twice, and learning it takes about as long as one of those.
    passes += 3 * _MEASURING * min(effort.basis_windows * WINDOW / tokens, 1)
    operations = rounded = 0.0
    for target in targets:
        experts, height, width = target.shape
        is_table = block_number(target.name) is None
        uses = 2 * effort.backward_share if is_table else passes
        operations += 2 * uses * tokens * min(experts, routed or experts) * height * width
        if target.width:
            rounded += experts * height * width
            operations += (5 if is_thorough else 1) * experts * height * width * max(0, width - _PROBE)
            if steps := effort.table_steps * effort.table_share if is_table else effort.block_steps:
                sides = width if is_table else width + min(height, MAX_CHUNK)
                operations += experts * steps * height * width * (4 * sides + _STEP_OPERATIONS)
                operations += experts * _DECOMPOSING * width**3
    return operations * per_operation / _PRODUCT_SHARE + rounded * per_weight


def _seconds(work: Callable[[], Tensor]) -> float:
    """Of the second call, since the first also sets things up. Reading a value waits for a GPU."""
    float(work().flatten()[0])
    start = time.perf_counter()
    float(work().flatten()[0])
    return time.perf_counter() - start


def in_words(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 45:
        return "under a minute"
    if minutes < 100:
        return "about a minute" if minutes == 1 else f"about {minutes} minutes"
    return f"about {seconds / 3600:.1f} hours"
