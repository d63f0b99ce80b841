"""Repeat a sample of a GPU's PyTorch operations on the CPU, as they happen.

Each operation is judged on its own inputs. So the GPU sees the real shapes, strides and offsets, a fault
gets a name, and a rounding that goes the other way does not count against all that follows from it.
"""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlx_assay.devices.trust import DeviceFault, require_close
from mlx_assay.upstream.torch_dispatch import TorchDispatchMode, named_arguments, operation_name, tree_map

CPU = torch.device("cpu")

# Of each kind of call, these are checked. Products are checked all along too.
_CHECKED_CALLS = {1, 2, *(8**power for power in range(1, 12))}
_PRODUCT_INTERVAL = 32
_PRODUCTS = {"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "linear": ("input", "weight")}
# A large product is checked at this many of its rows and columns, and any other large call is not.
_LINES = 48
_MOST_ELEMENTS = 1 << 26
# As shares of the largest value. The loose one is for 16 bits, and where a matrix magnifies rounding errors.
_TOLERANCE, _LOOSE_TOLERANCE = 1e-3, 0.02
_ILL_CONDITIONED = ("linalg_cholesky_ex", "linalg_solve_triangular")
_UNDEFINED = ("empty", "new_empty", "resize", "set_", "record_stream")
# Equal values may come in any order, so the indices of these are judged by what they point at.
_RANKING = ("sort", "topk", "min", "max", "median", "kthvalue")


def spot_checks(device: torch.device) -> AbstractContextManager[Any]:
    """A context, to enter any number of times, in which a wrong result on `device` raises DeviceFault."""
    return nullcontext() if device == CPU else _SpotChecks(device)


class _SpotChecks(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device_type = device.type
        self._calls: Counter[tuple[Any, ...]] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or not self._is_due(func, args):
            return func(*args, **kwargs)
        name, arguments = operation_name(func), named_arguments(func, args, kwargs)
        if name in _PRODUCTS and arguments.keys().isdisjoint(("out", "out_dtype")):
            return _checked_product(name, arguments, func(*args, **kwargs))
        if _is_unrepeatable(func, name, arguments):
            return func(*args, **kwargs)
        # Copied first, since the call may write into its arguments.
        cpu_args, cpu_kwargs = tree_map(_on_cpu, (args, kwargs))
        found = func(*args, **kwargs)
        try:
            expected = func(*cpu_args, **cpu_kwargs)
        except RuntimeError:
            # Fused attention and the like have no CPU kernel. Self-checks compare a whole model for those.
            return found
        _compare(name, named_arguments(func, cpu_args, cpu_kwargs), found, expected)
        return found

    def _is_due(self, func: Any, args: Any) -> bool:
        tensors = [each for each in (*args, *_first_list(args)) if isinstance(each, Tensor)]
        if tensors and not any(each.device.type == self._device_type for each in tensors):
            return False
        layouts = (
            (each.dtype, each.numel().bit_length(), each.is_contiguous(), each.storage_offset() > 0)
            for each in tensors
        )
        kind = (func, *layouts)
        count = self._calls[kind] = self._calls[kind] + 1
        return count in _CHECKED_CALLS or (
            not count % _PRODUCT_INTERVAL and operation_name(func) in _PRODUCTS
        )


def _first_list(args: Any) -> Any:
    """Where `cat` and `stack` have their tensors."""
    return args[0][:2] if args and isinstance(args[0], list | tuple) else ()


def _is_unrepeatable(func: Any, name: str, arguments: dict[str, Any]) -> bool:
    values = [*arguments.values(), *arguments.get("tensors", ())]
    elements = sum(each.numel() for each in values if isinstance(each, Tensor))
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return is_random or name.startswith(_UNDEFINED) or elements > _MOST_ELEMENTS


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to(CPU, copy=True)
    return CPU if isinstance(value, torch.device) else value


def _checked_product(name: str, arguments: dict[str, Any], found: Tensor) -> Tensor:
    left, right = (arguments[key] for key in _PRODUCTS[name])
    if left.ndim < 2 or right.ndim < 2:
        return found
    rows, columns = map(_some_lines, found.shape[-2:])
    left = _on_cpu(left[..., rows, :]).float()
    right = _on_cpu(right[columns]).T if name == "linear" else _on_cpu(right[..., columns])
    expected = left @ right.float()
    if (bias := arguments.get("bias")) is not None:
        expected += _on_cpu(bias).expand(found.shape[-1])[columns]
    # Where terms cancel, float32's error follows their size and not the sum's.
    terms = float((left.abs() @ right.float().abs()).max()) if expected.numel() else 0.0
    noise = 1e-5 * terms / max(float(expected.abs().max()), 1e-30) if 0 < terms < np.inf else 0.0
    tolerance = _tolerance(found) + noise
    require_close(f"PyTorch's {name}", _numpy(found[..., rows, columns]), _numpy(expected), tolerance)
    return found


def _some_lines(count: int) -> slice:
    """Evenly spread, and with the last, since an overflow or a partial tile shows at the end."""
    step = max(1, count // _LINES)
    return slice((count - 1) % step, None, step)


def _compare(name: str, arguments: dict[str, Any], found: Any, expected: Any) -> None:
    found, expected = (list(each) if isinstance(each, list | tuple) else [each] for each in (found, expected))
    if name == "linalg_cholesky_ex" and (expected[1].any() or _on_cpu(found[1]).any()):
        # A failed factor is undefined, and the caller adds damping.
        return
    if name in _RANKING and len(found) == 2 and arguments["self"].ndim:
        source, axis, indices = arguments["self"], arguments.get("dim", -1), _on_cpu(found[1])
        if ((indices < 0) | (indices >= source.shape[axis])).any():
            raise DeviceFault(f"PyTorch's {name} gives an index out of range")
        indices = indices if indices.ndim == source.ndim else indices.unsqueeze(axis)
        found[1], expected[1] = source.gather(axis, indices).view_as(expected[0]), expected[0]
        if not arguments.get("sorted", True):
            found, expected = (
                [_on_cpu(each).sort(axis).values for each in side] for side in (found, expected)
            )
    elif "norm" in name:
        # The statistics that a norm keeps for its gradient have each device's own form.
        del found[1:], expected[1:]
    for ours, theirs in zip(found, expected, strict=True):
        if theirs is not None:
            tolerance = _LOOSE_TOLERANCE if name in _ILL_CONDITIONED else _tolerance(theirs)
            require_close(f"PyTorch's {name}", _numpy(ours), _numpy(theirs), tolerance)


def _tolerance(value: Any) -> float:
    return _LOOSE_TOLERANCE if isinstance(value, Tensor) and value.element_size() == 2 else _TOLERANCE


def _numpy(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.asarray(value)
    value = _on_cpu(value)
    return (value.float() if value.is_floating_point() else value).numpy()
