"""Calibrate a tiny model on a GPU and on the CPU, before the GPU is given a real one."""

import math
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.devices.torch_gpu import (
    CPU,
    compare_tiny_model,
    on_trusted_device,
    tiny_model,
    tiny_windows,
    torch_check,
)
from mlx_assay.devices.trust import DeviceFault, SelfCheck
from mlx_assay.kernels import expand_packed
from mlx_assay.models.family import role_by_name
from mlx_assay.quantize.calibrate import quantize_model
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.calibration.workspace import kept_tensors
from mlx_assay.quantize.sensitivity import measure
from mlx_assay.quantize.width import Width
from mlx_assay.reference.model import Reference

T = TypeVar("T")

_WIDTH = Width(4, 32)
# One weight of each kind: a table, a plain matrix, one that writes to the residual stream, and experts.
_ROUNDED = r"embed_tokens|lm_head|0\.self_attn\.q_proj|0\.mlp\.down_proj|experts\.gate_up_proj"
# One device may multiply in bfloat16, and any near tie may be rounded the other way.
_RATIO = 1.25


def calibration_check(device: torch.device) -> SelfCheck:
    return torch_check("calibration", _rehearse, device)


def on_calibration_device(work: Callable[[torch.device], T], targets: Sequence[Target]) -> T:
    """Do a calibration or a budget's measurement on a GPU that is trusted with it, or else on the CPU."""
    return on_trusted_device(work, largest_tensor(targets), calibration_check)


def largest_tensor(targets: Sequence[Target]) -> int:
    """The elements of the largest weight or Hessian. PyTorch may fuse an expert's gate and up projections."""
    shapes = [target.shape for target in targets]
    return max(
        (experts * columns * max(columns, rows * min(experts, 2)) for experts, rows, columns in shapes),
        default=0,
    )


def _rehearse(device: torch.device) -> None:
    """Both methods check their own operations one by one. What is compared here is where they end."""
    compare_tiny_model(device, backward=True)
    found, expected = _figures(device), _figures(CPU)
    for what, figure in expected.items():
        if not figure / _RATIO <= found.get(what, math.nan) <= figure * _RATIO:
            raise DeviceFault(f"{what} is {found.get(what, math.nan):.3g}, and {figure:.3g} on the CPU")


def _figures(device: torch.device) -> dict[str, float]:
    model = tiny_model()
    tensors = {name: LazyTensor.of(weight.numpy().copy()) for name, weight in model.state_dict().items()}
    reference, targets = Reference(model, tensors, role_by_name, device), []
    for name, tensor in tensors.items():
        if len(tensor.shape) > 1:
            width, is_router = _WIDTH if re.search(_ROUNDED, name) else None, name.endswith(".gate.weight")
            name = f"{name.removesuffix('.weight')}.weight"
            targets.append(Target(name, tensor, width, torch.bfloat16, is_router))
    windows = tiny_windows(4, 48)
    with tempfile.TemporaryDirectory(prefix="mlx-assay-") as scratch:
        measured = measure(reference, windows, targets, Path(scratch, "budget"), lambda _: None)
        quantize_model(reference, windows, targets, Path(scratch), lambda _: None)
        kept = kept_tensors(Path(scratch))
        errors = {target.name: _error(target, kept) for target in targets if target.name in kept}
    return {f"the rounding error of {name}": error for name, error in errors.items()} | {
        f"the {method} sensitivity of {name}": by_width[str(_WIDTH)]
        for name, by_method in measured.items()
        for method, by_width in by_method.items()
    }


def _error(target: Target, kept: dict[str, LazyTensor]) -> float:
    module = target.name.removesuffix("weight")
    values = np.empty(target.weight.shape, np.float32)
    parts = [kept[module + part].read() for part in ("weight", "scales", "biases")]
    expand_packed(parts, _WIDTH.group_size, _WIDTH.bits, values)
    return float(np.linalg.norm(values - target.weight.read()))
