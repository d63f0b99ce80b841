"""A probe: one input that both the MLX model and the PyTorch reference are given."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False)
class Probe:
    kind: str
    """What it holds, such as `prose`, `code`, `short`, `long` or `image`."""
    inputs: dict[str, np.ndarray] = field(repr=False)
    """`input_ids` `[1, tokens]`, and a vision model's other inputs."""
    keep: int = 0
    """Logits are computed for this many of the last positions, or for all if it is 0."""

    @classmethod
    def of(cls, kind: str, ids: Any, keep: int = 0) -> "Probe":
        return cls(kind, {"input_ids": np.array(ids, np.int64)[None]}, keep)

    @property
    def ids(self) -> np.ndarray:
        return self.inputs["input_ids"][0] if "input_ids" in self.inputs else np.zeros(0, np.int64)

    def digest(self) -> str:
        digest = hashlib.sha256(str(self.keep).encode())
        for name, value in sorted(self.inputs.items()):
            digest.update(f"{name}{value.shape}{value.dtype}".encode() + value.tobytes())
        return digest.hexdigest()


class Recording(NamedTuple):
    """What to store of the reference's pass. Its outputs keep their own names, such as `logits`."""

    probe: Probe
    blocks: bool = False
    """Also store each block's input and output, as `layer.0.in` or `tower.3.out`."""
    inside: str = ""
    """Also store those of each module in this block, as `inside.mlp.in`."""
    greedy: int = 0
    """Generate this many tokens greedily, and store only them, as `ids`."""
