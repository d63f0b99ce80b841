"""Find the first module that departs from the reference.

Each block is fed the reference's input, so that an earlier block's error cannot reach it.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_assay.reference.cache import Arrays
from mlx_assay.tasks.probes import Probe, Recording
from mlx_assay.verify.harness.expected import Expected
from mlx_assay.verify.harness.streamed import Call, Layout, StreamedModel, first_array
from mlx_assay.verify.harness.tolerance import Gap, gap
from mlx_assay.verify.harness.watch import errors_from, is_mixture

# The names that transformers and MLX give to the same module.
_SAME = ({"mlp", "block_sparse_moe", "feed_forward"}, {"gate", "router"})


@dataclass(frozen=True)
class Location:
    module: str
    is_router_tie: bool
    forced: Gap
    """Of the outputs, when every block was fed the reference's input."""
    is_sound: bool
    """Whether each block alone, and all between them, is within rounding."""
    is_mixture: bool
    """Whether it has routers, whose ties the sum of such rounding can break."""


def locate(runner: StreamedModel, probe: Probe, expected: Expected) -> Location:
    """The first module that departs from the reference although its input does not."""
    [trace] = expected.get([Recording(probe, blocks=True)])
    allowed = 1e-5 * (1 + len(probe.ids) / 128)
    steps: list[tuple[str, np.ndarray]] = []
    outside: list[str] = []
    mixtures: set[str] = set()

    def forcing(call: Call) -> Any:
        if (label := runner.layout.labels.get(call.path)) is None:
            if not (block := runner.layout.block_of(call.path)) and "weight" in runner.modules[call.path]:
                outside.append(call.path)
            mixtures.update([block] if is_mixture(call) else [])
            return call.run()
        if (errors := _errors(probe, call.input, trace, f"{label}.in")) is not None:
            steps.append((_maker(runner.layout, outside, errors > allowed, call.path), errors))
            call = call.fed(trace[f"{label}.in"])
        outside.clear()
        output = call.run()
        if (
            errors := _errors(probe, result := first_array(output), trace, f"{label}.out")
        ) is None or result is None:
            return output
        steps.append((call.path, errors))
        right = mx.array(trace[f"{label}.out"]).reshape(result.shape)
        return right if output is result else type(output)(right if x is result else x for x in output)

    [outputs] = runner.run([lambda: runner.forward(probe, forcing)])
    forced = gap(probe, outputs, trace)
    worst = max((float(errors.max()) for _, errors in steps), default=0)
    is_sound = worst < allowed and forced.agrees
    if worst < allowed and forced.excess < 0.1:
        allowed = worst / 4  # The fault is fainter than the usual allowance for rounding.
    departing = [(path, count) for path, errors in steps if (count := int((errors > allowed).sum()))]
    if not departing:
        heads = [path for path in outside if "norm" not in path and "ln" not in path]
        return Location(heads[-1] if heads else "lm_head", False, forced, is_sound, bool(mixtures))
    # Where two router logits are within rounding of each other, either side may choose either expert.
    ties = 2 + len(probe.ids) * len(mixtures) // 2000
    is_tie = (
        forced.agrees and {path for path, _ in departing} <= mixtures and sum(n for _, n in departing) <= ties
    )
    path = departing[0][0]
    if path in runner.layout.labels and not is_tie:
        path = _inside(runner, probe, expected, path, trace, allowed)
    return Location(path, is_tie, forced, is_sound, bool(mixtures))


def _errors(probe: Probe, value: mx.array | None, trace: Arrays, name: str) -> np.ndarray | None:
    """As `errors_from`, with 0 for the patches that pad a picture. Nothing reads their states."""
    errors, places = errors_from(value, trace, name), probe.inputs.get("image_position_ids")
    if errors is None or places is None or name.startswith("layer."):
        return errors
    is_padding = (places < 0).all(-1).ravel()
    return np.where(is_padding, 0, errors) if is_padding.shape == errors.shape else errors


def _maker(layout: Layout, called: list[str], wrong: np.ndarray, block: str) -> str:
    """Which of the modules before a block made its wrong input. Only images go through a projector."""
    projectors = [path for path in called if layout.role(path) == "projector"]
    embeddings = [path for path in called if layout.role(path) == "embedding"]
    return (projectors if projectors and not wrong.all() else embeddings or called or [block])[0]


def _inside(
    runner: StreamedModel, probe: Probe, expected: Expected, block: str, trace: Arrays, allowed: float
) -> str:
    label = runner.layout.labels[block]
    [inside] = expected.get([Recording(probe, inside=label)])
    culprits = []

    def comparing(call: Call) -> Any:
        if call.path == block and _errors(probe, call.input, trace, f"{label}.in") is not None:
            return call.fed(trace[f"{label}.in"]).run()
        output = call.run()
        if call.path.startswith(f"{block}."):
            for name in _spellings(call.path.removeprefix(f"{block}.")):
                before = _errors(probe, call.input, inside, f"inside.{name}.in")
                after = _errors(probe, first_array(output), inside, f"inside.{name}.out")
                if before is not None and after is not None and before.max() <= allowed:
                    culprits.extend([call.path] if after.max() > max(allowed, 10 * before.max()) else [])
        return output

    runner.run([lambda: runner.forward(probe, comparing)])
    return culprits[0] if culprits else block


def _spellings(path: str) -> list[str]:
    first, _, rest = path.partition(".")
    names = next((same for same in _SAME if first in same), {first})
    return [f"{name}.{tail}" for name in names for tail in _spellings(rest)] if rest else list(names)
