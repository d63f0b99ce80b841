"""Compare the blocks of a running MLX model with the reference's recorded inputs and outputs."""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_assay.metrics import token_errors
from mlx_assay.reference.cache import Arrays
from mlx_assay.verify.harness.streamed import Call, Layout, first_array


@dataclass
class Watch:
    """A tap that measures each block's output. If `forced`, each block is fed the reference's input."""

    layout: Layout
    trace: Arrays
    forced: bool = False
    errors: dict[str, np.ndarray] = field(default_factory=dict)
    """By block, for each token."""
    experts: dict[str, np.ndarray] = field(default_factory=dict)
    """By block, the experts `[tokens, chosen]` in rising order."""

    def __call__(self, call: Call) -> Any:
        if (label := self.layout.labels.get(call.path)) is None:
            if is_mixture(call):
                chosen = np.sort(np.asarray(call.args[1]), -1)
                self.experts[self.layout.block_of(call.path)] = chosen.reshape(-1, chosen.shape[-1])
            return call.run()
        if self.forced and errors_from(call.input, self.trace, f"{label}.in") is not None:
            call = call.fed(self.trace[f"{label}.in"])
        output = call.run()
        if (errors := errors_from(first_array(output), self.trace, f"{label}.out")) is not None:
            self.errors[call.path] = errors
        return output


def is_mixture(call: Call) -> bool:
    """Whether this is a call of stacked experts, with the tokens and each one's experts."""
    routed = len(call.args) > 1 and isinstance(call.args[1], mx.array)
    return routed and call.path.endswith(("switch_mlp", "switch_glu", "experts"))


def errors_from(value: mx.array | None, trace: Arrays, name: str) -> np.ndarray | None:
    """Relative errors `[tokens]` from `trace[name]`. None if the two frameworks hold different things."""
    if value is None or name not in trace or value.dtype != mx.float32:
        return None
    wanted = trace[name]
    same = value.size == wanted.size and value.shape[-1:] == wanted.shape[-1:] and wanted.dtype == np.float32
    return token_errors(np.asarray(value), wanted) if same and value.ndim else None
