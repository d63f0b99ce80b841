"""Which modules a quantized folder's loss comes from.

One group of weights after another gets the source's values back, and the fall in the KL is its share.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
from mlx_assay.convert.plan import Plan
from mlx_assay.quantize.rtn import quantize
from mlx_assay.quantize.width import Width
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import module_of
from mlx_assay.verify.harness.scores import score
from mlx_assay.verify.harness.streamed import Call, Read, StreamedModel, first_array

_WORDS = {"embedding": "the embedding", "head": "the head", "attention": "attention"}
_SUSPECT_LAYERS = 2
# A layer is a suspect with this many times an even share of the layers' squared errors.
_UNEVEN = 3
_NOTABLE_SHARE = 0.25


class Cause(NamedTuple):
    words: str
    rules: list[str]
    """The globs for `--rule` that reach its weights. The last cause has none: it is all the rest."""
    names: list[str]
    kl: float = 0


@dataclass(frozen=True)
class Sample:
    """The first tokens of each window, on which other weights are tried in float32."""

    context: Context
    tokens: int

    @property
    def _length(self) -> int:
        return max(2, self.tokens // len(self.context.probes.windows))

    def as_run(self) -> float:
        assert self.context.stock
        scores = self.context.stock.scores
        return float(
            np.concatenate([scores[each].kl[: self._length] for each in self.context.probes.windows]).mean()
        )

    def kl(self, read: Read, first_tap: Callable[[StreamedModel, Call], Any] | None = None) -> float:
        context = self.context
        runner, windows = context.pair.runner(read), context.probes.windows

        def measure(window: Probe) -> np.ndarray:
            start = Probe.of(window.kind, window.ids[: self._length])
            tap = partial(first_tap, runner) if first_tap and window is windows[0] else Call.run
            logits = runner.forward(start, tap)["logits"]
            return score(start, context.reference.outputs[window]["logits"][: len(logits)], logits, str).kl

        return float(np.concatenate(runner.run([partial(measure, window) for window in windows])).mean())


def rounding(context: Context, widths: Mapping[str, Width | None], dtype: np.dtype) -> Read:
    """The source's weights, as plain rounding to these widths would leave them."""

    def read(name: str) -> mx.array:
        original = context.pair.original(name)
        if original is None or (width := widths.get(name)) is None:
            return context.pair.read_original(name)
        result = np.empty(original.shape, np.float32)
        rows, rounded = result.reshape(-1, result.shape[-1]), replace(original, width=width)
        for start, stop in original.chunks():
            [floats] = original.raw(start, stop)
            rounded.decode(quantize(floats.astype(dtype, copy=False), width), rows[start:stop])
        return mx.array(result)

    return read


def rounding_by(context: Context, plan: Plan) -> Read:
    """The source's weights, as plain rounding would leave them in the plan's folder."""
    widths = {tensor.name: tensor.width for tensor in plan.tensors}
    return rounding(context, widths, FLOAT_DTYPES[plan.config["dtype"]])


def find_causes(sample: Sample, read: Read, start: float, *, is_entangled: bool) -> list[Cause]:
    """Groups that hold each quantized weight once. With `read`'s weights, the sample's KL is `start`.

    Entangled weights make up for the errors before them. Attention that gets the source's values back then
    stops doing so for the MLPs, and would seem to lose nothing, so the two are not told apart.
    """
    context = sample.context
    left = [name for name, parameter in context.parameters.items() if parameter.width]
    causes: list[Cause] = []
    suspects = _Suspects(context, read, left)

    def with_role(*roles: str) -> list[str]:
        return [name for name in left if context.pair.role(module_of(name)) in roles]

    def kl_without(names: Iterable[str]) -> float:
        rounded = set(left).difference(names)
        return sample.kl(
            lambda name: read(name) if name in rounded else context.pair.read_original(name),
            None if suspects.errors else suspects.tap,
        )

    def take(cause: Cause, after: float) -> None:
        nonlocal start, left
        causes.append(cause._replace(kl=max(start - after, 0)))
        start, left = min(start, after), [name for name in left if name not in cause.names]

    if ends := with_role("embedding", "head"):
        roles, after = [role for role in ("embedding", "head") if with_role(role)], kl_without(ends)
        if is_entangled:
            # Restored, they seem to lose too little, and alone too much. The mean is their Shapley value.
            after = max((after + start - kl_without(set(left).difference(ends))) / 2, 0)
        elif len(roles) > 1 and start - after > _NOTABLE_SHARE * start:
            take(
                Cause(_WORDS["embedding"], [roles.pop(0)], with_role("embedding")),
                kl_without(with_role("embedding")),
            )
        take(Cause(" and ".join(_WORDS[role] for role in roles), roles, with_role(*roles)), after)
    elif suspects.blocks:
        kl_without([])
    if (names := suspects.worst()) and start - (after := kl_without(names)) > _NOTABLE_SHARE * start:
        modules = [module_of(name) for name in names]
        take(Cause(" and ".join(modules), modules, names), after)
    if is_entangled:
        return [*causes, Cause("the layers", [], left, start)]
    if names := with_role("attention"):
        take(Cause(_WORDS["attention"], ["attention"], names), kl_without(names))
    words = "the experts" if with_role("expert") else "the MLPs" if with_role("other") else "the rest"
    is_plain = all("mlp" in name or "feed_forward" in name for name in with_role("other"))
    return [*causes, Cause(words if is_plain else "the other modules", [], left, start)]


@dataclass
class _Suspects:
    """The weights that make most of the error, in the layers whose own error stands out."""

    context: Context
    read: Read
    quantized: list[str]
    errors: dict[str, dict[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        squares = [(layer.alone or 0) ** 2 for layer in self.context.measurements.layers()]
        least = sum(squares) * min(_UNEVEN / max(len(squares), 1), 1 / 3)
        ranked = sorted(zip(squares, self.context.pair.layout.layers, strict=False), reverse=True)
        self.blocks = [block for square, block in ranked[:_SUSPECT_LAYERS] if square > least]

    def tap(self, runner: StreamedModel, call: Call) -> Any:
        if call.path in self.blocks:
            names = [name for name in self.quantized if runner.layout.block_of(name) == call.path]
            with runner.holding(names, self.context.pair.read_original):
                exact, errors = np.array(first_array(call.rehearse())), {}
                for name in names:
                    runner.assign([name], self.read)
                    errors[name] = float(np.square(np.asarray(first_array(call.rehearse())) - exact).sum())
                    runner.assign([name], self.context.pair.read_original)
            self.errors[call.path] = errors
        return call.run()

    def worst(self) -> list[str]:
        return [
            name
            for errors in self.errors.values()
            for name, error in errors.items()
            if error > _NOTABLE_SHARE * sum(errors.values())
        ]
