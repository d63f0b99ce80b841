"""A source's tensors under an MLX model's names and in its layout, each still read on demand."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import starmap

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.checkpoint.quantized import Packed
from mlx_assay.errors import InputError
from mlx_assay.models.arrays import mlx_dtype, numpy_dtype, to_mlx, to_numpy
from mlx_assay.models.spans import Sanitize, Span, cut, trace


@dataclass(frozen=True)
class MappedTensor(LazyTensor):
    sources: tuple[str, ...]
    spans: tuple[Span, ...] | None
    """The runs of source elements that it consists of, or None if `sanitize` computes it."""
    packed: Packed | None = None
    """Where the source is quantized in a way that MLX can store."""


def map_tensors(
    tensors: Mapping[str, LazyTensor],
    model: nn.Module,
    packed: Mapping[str, Packed] | None = None,
    sanitize: Sanitize | None = None,
) -> dict[str, MappedTensor]:
    """What `sanitize`, by default the model's, makes of these tensors. No weight is read."""
    sanitize = sanitize or getattr(model, "sanitize", dict)
    try:
        origins = trace(sanitize, _placeholders(tensors))
    except KeyError as error:
        raise InputError(f"The checkpoint lacks the tensor {error}. Download it again.") from None
    except (ValueError, IndexError, AssertionError, RuntimeError, TypeError, ArithmeticError) as error:
        raise InputError(f"The tensors do not fit config.json ({error}). Check the config's sizes.") from None

    # Two results are kept, because threads read the end of one tensor and the start of the next together.
    compute = lru_cache(maxsize=2)(partial(_compute, sanitize, tensors))
    computing = threading.Lock()

    def read_computed(name: str, start: int, stop: int) -> np.ndarray:
        with computing:
            return compute(name, origins[name].sources)[start:stop]

    mapped = {}
    for name, (shape, dtype, sources, spans) in origins.items():
        if spans:
            read = partial(read_spans, tensors, spans)
            kept = _packed_rows(tensors, packed or {}, shape, spans)
            mapped[name] = MappedTensor(shape, tensors[spans[0].source].dtype, read, sources, spans, kept)
        else:
            mapped[name] = MappedTensor(
                shape, numpy_dtype(dtype), partial(read_computed, name), sources, None
            )
    return mapped


def check_fit(tensors: Mapping[str, LazyTensor | mx.array], model: nn.Module) -> None:
    """Refuse a missing, surplus or misshapen tensor."""
    expected = dict(tree_flatten(model.parameters()))
    advice = "Check that config.json and the weights come from the same model."
    if missing := sorted(expected.keys() - tensors.keys()):
        raise InputError(f"The checkpoint lacks {some_tensors(missing)}. {advice}")
    if surplus := sorted(tensors.keys() - expected.keys()):
        raise InputError(f"The model has no place for {some_tensors(surplus)}. {advice}")
    for name, array in expected.items():
        tensor, shape = tensors[name], array.shape
        if isinstance(tensor, LazyTensor) and not tensor.is_float and mx.issubdtype(array.dtype, mx.floating):
            raise InputError(f"Tensor {name} is {tensor.dtype}, and the model needs floats. {advice}")
        if tensor.shape != shape:
            raise InputError(
                f"Tensor {name} has the shape {list(tensor.shape)}, "
                f"and config.json implies {list(shape)}. {advice}"
            )


def some_tensors(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _placeholders(tensors: Mapping[str, LazyTensor]) -> dict[str, mx.array]:
    return {name: mx.zeros(tensor.shape, mlx_dtype(tensor.dtype)) for name, tensor in tensors.items()}


def read_spans(
    tensors: Mapping[str, LazyTensor], spans: tuple[Span, ...], start: int, stop: int
) -> np.ndarray:
    runs = [tensors[span.source].read_flat(span.start, span.stop) for span in cut(spans, start, stop)]
    return runs[0] if len(runs) == 1 else np.concatenate(runs)


def _packed_rows(
    tensors: Mapping[str, LazyTensor],
    packed: Mapping[str, Packed],
    shape: tuple[int, ...],
    spans: tuple[Span, ...],
) -> Packed | None:
    """The codes of a weight that consists of whole rows of sources with one width."""
    names = {span.source for span in spans}
    if not names <= packed.keys() or len({packed[name][:3] for name in names}) > 1:
        return None
    first, row = packed[spans[0].source], shape[-1]
    if any(tensors[span.source].shape[-1] != row or span.start % row or span.stop % row for span in spans):
        return None
    is_changed = any(packed[name].decoded is not tensors[name] for name in names)

    def part(index: int, like: LazyTensor) -> LazyTensor:
        length = like.shape[-1]
        runs = tuple(Span(name, start // row * length, stop // row * length) for name, start, stop in spans)
        read = partial(read_spans, {name: packed[name].parts[index] for name in names}, runs)
        return LazyTensor((*shape[:-1], length), like.dtype, read)

    return first._replace(parts=() if is_changed else tuple(starmap(part, enumerate(first.parts))))


def _compute(
    sanitize: Sanitize, tensors: Mapping[str, LazyTensor], name: str, sources: tuple[str, ...]
) -> np.ndarray:
    """One flat output. `sanitize` sees every name, but only this output's sources hold data."""
    weights = _placeholders(tensors) | {source: to_mlx(tensors[source].read()) for source in sources}
    result = to_numpy(mx.contiguous(sanitize(weights)[name].reshape(-1)))
    del weights
    mx.clear_cache()
    return result
