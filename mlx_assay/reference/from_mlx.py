"""An MLX folder's tensors under PyTorch's names and in its layout, by undoing the mapping that made them."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np

from mlx_assay.checkpoint import Checkpoint, LazyTensor
from mlx_assay.errors import InputError
from mlx_assay.models.mapping import MappedTensor, Span, map_tensors, read_spans
from mlx_assay.models.registry import family_for

# Up to here, float32 holds every element's index exactly.
_COUNTABLE = 1 << 23


def torch_tensors(checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, LazyTensor]:
    """`shapes` describes the PyTorch model's checkpoint. A parameter that the folder lacks is left out."""
    family = family_for(checkpoint.config)
    config = family.translate_config(checkpoint)
    held = map_tensors(checkpoint.tensors, family.build(config))
    indices = {name: LazyTensor(shape, np.dtype("float32"), _indices) for name, shape in shapes.items()}
    pieces: dict[str, list[tuple[int, Span]]] = defaultdict(list)
    # A repaired folder holds what its source's definition in MLX drops.
    tensors = {name: t for name, t in checkpoint.tensors.items() if name in shapes and name not in held}
    for name, mapped in map_tensors(indices, family.build(config)).items():
        if name not in held or held[name].shape != mapped.shape or not mapped.sources:
            continue
        position = 0
        for span in mapped.spans or ():
            pieces[span.source].append((span.start, Span(name, position, position + span.stop - span.start)))
            position += span.stop - span.start
        if mapped.spans is None:
            tensors[mapped.sources[0]] = _undone(name, held[name], mapped, shapes[mapped.sources[0]])
    for name, found in pieces.items():
        # A tied embedding may have been copied to the head too.
        spans = tuple(span for _, span in sorted(dict(found).items()))
        tensors[name] = LazyTensor(
            shapes[name], held[spans[0].source].dtype, partial(read_spans, held, spans)
        )
    return tensors


def _indices(start: int, stop: int) -> np.ndarray:
    return np.arange(start, stop, dtype=np.float32)


def _undone(name: str, tensor: LazyTensor, mapped: MappedTensor, shape: tuple[int, ...]) -> LazyTensor:
    """Where the indices went shows a transposition, and the least of them an offset."""
    moved = mapped.read_flat(0, mapped.size) if mapped.size == np.prod(shape) <= _COUNTABLE else np.zeros(2)
    offset, order = moved.min(), np.argsort(moved)
    if not np.array_equal(moved[order] - offset, _indices(0, len(moved))):
        raise InputError(
            f"The source is an MLX folder, and PyTorch cannot take its {name}. "
            "Give the original model with --source."
        )
    return LazyTensor.of((tensor.read_flat(0, tensor.size).astype(np.float32)[order] - offset).reshape(shape))
