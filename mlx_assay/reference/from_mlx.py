"""An MLX folder's tensors under PyTorch's names and in its layout, by undoing the mapping that made them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial

import numpy as np

from mlx_assay.checkpoint import Checkpoint, LazyTensor
from mlx_assay.errors import InputError
from mlx_assay.models.layouts import lenient_sanitize
from mlx_assay.models.mapping import MappedTensor, Span, map_tensors, read_spans
from mlx_assay.models.registry import family_for

_FLOAT32 = np.dtype("float32")
# An element's index is passed as two digits in this base, since float32 could not hold it whole.
_BASE = 1 << 14
# What a probe puts in each element, from its tensor's number and its own index.
_PROBES: dict[str, Callable[[int, np.ndarray], np.ndarray]] = {
    "zero": lambda _, index: 0 * index,
    "one": lambda _, index: 0 * index + 1,
    "tensor": lambda number, index: 0 * index + number,
    "high": lambda _, index: index // _BASE,
    "low": lambda _, index: index % _BASE,
}

Probed = Callable[[str], Mapping[str, MappedTensor]]


def torch_tensors(checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, LazyTensor]:
    """`shapes` describes the PyTorch model's checkpoint. A parameter that the folder lacks is left out."""
    family = family_for(checkpoint.config)
    config = family.translate_config(checkpoint)
    held = map_tensors(checkpoint.tensors, family.build(config))
    numbers = {name: number for number, name in enumerate(shapes)}

    @cache
    def probed(probe: str) -> dict[str, MappedTensor]:
        def read(number: int, start: int, stop: int) -> np.ndarray:
            return _PROBES[probe](number, np.arange(start, stop)).astype(_FLOAT32)

        filled = {name: LazyTensor(shapes[name], _FLOAT32, partial(read, n)) for name, n in numbers.items()}
        model = family.build(config)
        return map_tensors(filled, model, sanitize=lenient_sanitize(model, checkpoint.config))

    outputs: dict[str, list[str]] = defaultdict(list)
    for name, mapped in probed("zero").items():
        for source in mapped.sources if name in held and held[name].shape == mapped.shape else ():
            outputs[source].append(name)
    # A repaired folder holds what its source's definition in MLX drops.
    tensors = {name: t for name, t in checkpoint.tensors.items() if name in shapes and name not in held}
    # A reader takes a tensor in several runs.
    undone = lru_cache(1)(
        lambda name: _undone(name, numbers[name], shapes[name], outputs[name], held, probed)
    )
    for source, names in outputs.items():
        if all(probed("zero")[name].spans for name in names):
            tensors[source] = _regathered(source, shapes[source], names, held, probed("zero"))
        else:
            read = partial(lambda name, start, stop: undone(name)[start:stop], source)
            tensors[source] = LazyTensor(shapes[source], _FLOAT32, read)
    return tensors


def _regathered(
    source: str,
    shape: tuple[int, ...],
    outputs: list[str],
    held: Mapping[str, LazyTensor],
    mapped: Mapping[str, MappedTensor],
) -> LazyTensor:
    """A tensor whose runs were only renamed, cut or stacked. A tied embedding may be in two outputs."""
    runs = {}
    for name in outputs:
        position = 0
        for span in mapped[name].spans or ():
            if span.source == source:
                runs[span.start] = Span(name, position, position + span.stop - span.start)
            position += span.stop - span.start
    spans = tuple(span for _, span in sorted(runs.items()))
    return LazyTensor(shape, held[outputs[0]].dtype, partial(read_spans, held, spans))


def _undone(
    source: str,
    number: int,
    shape: tuple[int, ...],
    outputs: list[str],
    held: Mapping[str, LazyTensor],
    probed: Probed,
) -> np.ndarray:
    """A flat tensor whose elements were moved, scaled or offset. The probes show what befell each one."""
    values = np.zeros(np.prod(shape, dtype=int), _FLOAT32)
    is_found = np.zeros(len(values), bool)
    for name in outputs:
        offset = probed("zero")[name].read().astype(_FLOAT32).reshape(-1)
        scale = probed("one")[name].read().astype(_FLOAT32).reshape(-1) - offset
        parts = (*(probed(probe)[name] for probe in ("tensor", "high", "low")), held[name])
        with np.errstate(all="ignore"):
            tensor, high, low, stored = (
                (p.read().astype(_FLOAT32).reshape(-1) - offset) / scale for p in parts
            )
            is_own = (np.abs(tensor - number) < 0.25) & (np.abs(low - np.rint(low)) < 0.25)
        index = np.rint(high[is_own]).astype(int) * _BASE + np.rint(low[is_own]).astype(int)
        if ((index >= 0) & (index < len(values))).all():
            values[index], is_found[index] = stored[is_own], True
    if not is_found.all():
        raise InputError(
            f"The source is an MLX folder, from which PyTorch's {source} cannot be had again. "
            "Give the original model with --source."
        )
    return values
