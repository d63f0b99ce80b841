"""Stand in for the `mlx_lm` package, whose `__init__` imports transformers and so takes seconds."""

import sys
from importlib.util import find_spec, module_from_spec
from typing import Any


def defer_mlx_lm_imports() -> None:
    """Let `mlx_lm.models` be imported without `mlx_lm/__init__.py`, which takes seconds.

    The package's own names still appear on first use. Only the command does this, since it owns the
    process: in a user's program `mlx_lm.generate` could come out as the module and not the function.
    """
    spec = None if "mlx_lm" in sys.modules else find_spec("mlx_lm")
    if spec is None or (loader := spec.loader) is None:
        return
    package = module_from_spec(spec)

    def finish_import(name: str) -> Any:
        if name not in ("__version__", "__all__", "convert", "load") and "generate" not in name:
            raise AttributeError(name)
        del package.__dict__["__getattr__"]
        loader.exec_module(package)
        return getattr(package, name)

    package.__dict__["__getattr__"] = finish_import
    sys.modules["mlx_lm"] = package
