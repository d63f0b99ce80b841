"""What the workflow is asked to make, and where it goes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mlx_assay.convert.options import Options
from mlx_assay.errors import InputError
from mlx_assay.runtimes.memory import GIB, parse_memory

if TYPE_CHECKING:
    pass

from mlx_assay.convert.options import SIZES
from mlx_assay.convert.record import variant_name


@dataclass(frozen=True)
class FolderSpec:
    """How one folder is made and checked."""

    options: Options
    verifies: bool = True
    """False skips both the check against PEFT and `verify`."""
    gates: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `verify` that differ from their defaults."""
    kv: Mapping[str, Any] | None = None
    """The arguments of the KV profiler. None makes no profile."""
    variant: str | None = None
    """The folder's name in a set. Such a folder's report is reused while it is current."""
    replaces: bool = False
    """Whether a folder that we wrote from another source, or with other options, gives way."""
    is_goal: bool = False
    """Whether the size in `options` gives way to the smallest that meets the gate `max_kl`."""

    @classmethod
    def of(cls, options: Mapping[str, Any], max_kl: float | None, **rest: Any) -> "FolderSpec":
        """From the flags. `max_kl` is the gate, and with no size it is the goal too."""
        if max_kl is None:
            return cls(Options(**options), **rest)
        if not 0 <= max_kl < math.inf:
            raise InputError(f"--max-kl cannot be {max_kl}. Give nats a token, such as 0.1.")
        if not rest.get("verifies", True):
            raise InputError("--max-kl needs the check that --no-verify skips. Give only one of them.")
        is_sized = any(options.get(name) is not None for name in SIZES) or options.get("dequantize")
        is_goal = not is_sized and options.get("mode", "affine") == "affine"
        rest["gates"] = {**rest.get("gates", {}), "max_kl": max_kl}
        return cls(Options(**{**options, "bpw": 4.5} if is_goal else options), is_goal=is_goal, **rest)

    @property
    def name(self) -> str:
        """The variant's name, or else the one that its size suggests."""
        if self.variant:
            return self.variant
        if self.is_goal:
            return f"kl{self.gates['max_kl']:g}"
        if self.options.fit is not None:
            return f"fit{parse_memory(self.options.fit) / GIB:g}GB"
        return variant_name(self.options)


@dataclass(frozen=True)
class Destination:
    """The arguments of `publish`. For a set, `repo` is a pattern with `{model}` and `{variant}`."""

    repo: str
    public: bool = False
    pull_request: bool = False
    dry_run: bool = False
