"""Intercept a block's matrix multiplications, whatever its modules are called.

Each matmul is caught as PyTorch performs it. Its weight is matched to the MLX model's by the values in its
rows. So PyTorch may fuse, split, stack, transpose or interleave weights that MLX does not.
Large matmuls run in bfloat16 where the hardware has it, which is exact enough for statistics.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlx_assay.quantize.calibration.target import Target

_SIGNED_COLUMNS = 64
_MULTIPLIERS = np.random.default_rng(0).integers(1 << 62, size=_SIGNED_COLUMNS) * 2 + 1
_MATMULS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm)

Group = tuple[str, ...]
"""The names of the targets that PyTorch multiplies by in one product."""


# On a CPU, PyTorch and oneDNN each keep 1,024 compiled bfloat16 products, one a shape. Every expert has
# another number of tokens, so these would grow to gigabytes. Both are read at the first such product.
for _capacity in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
    os.environ.setdefault(_capacity, "32")


def narrowed(values: Tensor) -> Tensor:
    """The values in the dtype that large products are taken in."""
    return values.to(_product_dtype(values.device))


@cache
def _product_dtype(device: torch.device) -> torch.dtype:
    """Models are trained in bfloat16, and it is three times as fast where the hardware has it."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


@dataclass(eq=False)
class Matmul:
    """One matrix that the block multiplies by."""

    exact: Tensor
    """`[outputs, inputs]`"""
    rounded: Tensor
    """The same, with the rows that have been quantized so far."""
    expert: int = 0
    rows: dict[str, slice | Tensor] = field(default_factory=dict)
    """Where the rows of each target are."""

    @property
    def group(self) -> Group:
        return tuple(self.rows)

    def replace(self, name: str, values: Tensor) -> None:
        if self.rounded is self.exact:
            self.rounded = self.exact.clone()
        self.rounded[self.rows[name]] = values.to(self.rounded.dtype)


Handler = Callable[[Matmul, Tensor], Tensor]
"""From a matmul and its inputs `[..., inputs]` to the outputs that the block goes on with."""


def multiply(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.linear(inputs.to(weight.dtype), weight).float()


def add_product(sums: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `leftᵀ right`, multiplied in their own dtype, to float32 sums."""
    if left.dtype == sums.dtype:
        sums.addmm_(left.T, right)
    else:
        sums += left.T @ right


def exact_product(matmul: Matmul, inputs: Tensor) -> Tensor:
    return multiply(inputs, matmul.exact)


class Interceptor:
    """Until `close`, each product with one of the module's weights goes to `handler`."""

    def __init__(self, module: torch.nn.Module, targets: Sequence[Target] = ()) -> None:
        self.handler: Handler = exact_product
        self.matmuls: dict[tuple[Any, ...], Matmul] = {}
        self._unclaimed: dict[int, list[tuple[str, int, np.ndarray]]] = {}
        for target in targets:
            experts, rows, _ = target.shape
            for expert in range(experts):
                signatures = _signatures(target.weight.read_rows(expert * rows, (expert + 1) * rows))
                self._unclaimed.setdefault(int(signatures.max()), []).append(
                    (target.name, expert, signatures)
                )
        self._originals = [
            (owner._parameters, name, weight)
            for owner in module.modules()
            for name, weight in owner._parameters.items()
            if weight is not None and weight.ndim in (2, 3)
        ]
        for parameters, name, weight in self._originals:
            parameters[name] = _InterceptedWeight.of(weight, self)

    def close(self) -> None:
        for parameters, name, weight in self._originals:
            # A streamed block may have been unloaded since.
            if isinstance(parameters[name], _InterceptedWeight):
                parameters[name] = weight
        self._originals, self.matmuls, self.handler = [], {}, exact_product

    def product(self, inputs: Tensor, weight: Tensor) -> Tensor:
        if weight.ndim == 3:
            return torch.stack([self.product(*pair) for pair in zip(inputs, weight, strict=True)])
        # On MPS a storage's pointer is a buffer's handle, so a sum of it and an offset is not unique.
        key = (weight.untyped_storage().data_ptr(), weight.storage_offset(), weight.shape, weight.stride())
        if key not in self.matmuls:
            self.matmuls[key] = self._locate(weight)
        return self.handler(self.matmuls[key], inputs)

    def _locate(self, weight: Tensor) -> Matmul:
        fast = narrowed(weight).contiguous()
        matmul = Matmul(fast, fast)
        if not self._unclaimed:
            return matmul
        present = _signatures(weight.cpu().numpy())
        order = present.argsort(kind="stable")
        for key in dict.fromkeys(present.tolist()):
            candidates = self._unclaimed.get(key, [])
            for position, (name, expert, wanted) in enumerate(candidates):
                if (matmul.rows and expert != matmul.expert) or not np.isin(wanted, present).all():
                    continue
                rows = order[np.searchsorted(present, wanted, sorter=order)]
                first = int(rows[wanted.argmax()] - wanted.argmax())
                in_a_run = first >= 0 and np.array_equal(present[first : first + len(wanted)], wanted)
                matmul.expert = expert
                matmul.rows[name] = (
                    slice(first, first + len(wanted))
                    if in_a_run
                    else torch.from_numpy(rows).to(weight.device)
                )
                del candidates[position]
                break
        matmul.rows = dict(sorted(matmul.rows.items()))
        return matmul


def _signatures(matrix: np.ndarray) -> np.ndarray:
    """A hash of each row, the same in any float dtype that holds its values."""
    columns = np.linspace(0, matrix.shape[1] - 1, _SIGNED_COLUMNS).astype(int)
    bits = matrix[:, columns].astype(np.float32).view(np.int32)
    # A row of zeros, which many matrices may share, gets the least hash of all.
    return (bits.astype(np.int64) * _MULTIPLIERS).sum(1) & np.iinfo(np.int64).max


class _InterceptedWeight(Tensor):
    """A weight, or a view of one."""

    interceptor: Interceptor

    @staticmethod
    def of(weight: Tensor, interceptor: Interceptor) -> "_InterceptedWeight":
        wrapped = weight.as_subclass(_InterceptedWeight)
        wrapped.interceptor = interceptor
        return wrapped

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            match args:
                case (inputs, _InterceptedWeight() as weight, *rest) if func is torch.nn.functional.linear:
                    bias, matrix = rest[0] if rest else kwargs.get("bias"), weight.as_subclass(Tensor)
                case (bias, inputs, _InterceptedWeight() as weight) if func is torch.addmm and not kwargs:
                    matrix = weight.as_subclass(Tensor).mT
                case (inputs, _InterceptedWeight() as weight) if func in _MATMULS and weight.ndim in (
                    2,
                    inputs.ndim,
                ):
                    bias, matrix = None, weight.as_subclass(Tensor).mT
                case _:
                    return _wrap_view(func(*args, **kwargs), args[0] if args else None)
            outputs = weight.interceptor.product(inputs, matrix)
            return outputs if bias is None else outputs + bias


def _wrap_view(result: Any, source: Any) -> Any:
    is_view = (
        isinstance(source, _InterceptedWeight)
        and isinstance(result, Tensor)
        and result.ndim in (2, 3)
        and result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    )
    return _InterceptedWeight.of(result, source.interceptor) if is_view else result


def squared_norm(vectors: Tensor) -> Tensor:
    """The squared norm of each row, kept above zero."""
    return torch.linalg.vector_norm(vectors, dim=-1).square() + 1e-30


def slope(cause: Tensor, effect: Tensor) -> float:
    """The multiple of `cause` that is nearest to `effect`."""
    return float((cause * effect).sum() / squared_norm(cause.flatten()))
