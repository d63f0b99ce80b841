"""See each of PyTorch's operations as it reaches a device's kernel. PyTorch keeps these names private."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

__all__ = ["TorchDispatchMode", "named_arguments", "operation_name", "tree_map"]


def operation_name(func: Any) -> str:
    """`mm` for `aten.mm.default` and for `aten.mm.out`."""
    return func._schema.name.partition("::")[2]


def named_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were given, by their names in the operation's schema."""
    return {spec.name: value for spec, value in zip(func._schema.arguments, args, strict=False)} | kwargs
