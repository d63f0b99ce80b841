"""Whether weights hold the adapter that lies beside them.

transformers applies such an adapter. Yet trainers also leave one beside the weights that they merged it into.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mlx_assay.checkpoint.lora.files import Adapter
from mlx_assay.checkpoint.lora.merge import with_adapter
from mlx_assay.checkpoint.lora.places import Places
from mlx_assay.checkpoint.reader import Checkpoint
from mlx_assay.checkpoint.tensor import LazyTensor

_SAMPLED_TENSORS = 16
_SAMPLED_WEIGHTS = 1 << 18


def holds_adapter(model: Checkpoint, base: Checkpoint, adapter: Adapter) -> bool | None:
    """True if `model` is `base` with the adapter, False if it is `base`, and None if that cannot be told."""
    samples = list(_samples(model, base, adapter))
    if not samples:
        return None
    found, plain, merged, plain_rounded, merged_rounded = np.concatenate(samples, axis=1)
    if base.source.id == model.source.id:
        # An update that is made from the weights lies along them, merged or not.
        is_independent = not adapter.start and all(
            edit.operation is np.add for edit in adapter.edits.values()
        )
        return False if is_independent and _lacks(found, merged - plain) else None
    to_plain, to_merged = np.linalg.norm(found - plain_rounded), np.linalg.norm(found - merged_rounded)
    if 2 * to_plain <= to_merged:
        return False
    return True if 2 * to_merged <= to_plain else None


def _lacks(weights: np.ndarray, update: np.ndarray) -> bool:
    """Whether the weights lack the update, for a folder that is its own adapter's base.

    A merge may have been saved over that base.
    Merging adds 1 to the weights' projection on the update, which is otherwise near 0.
    """
    if not (whole := update @ update):
        return True
    projection, standard_error = weights @ update / whole, np.linalg.norm(weights * update) / whole
    return bool(projection < min(0.5, 1 - 3 * standard_error))


def _samples(model: Checkpoint, base: Checkpoint, adapter: Adapter) -> Iterator[np.ndarray]:
    """`[5, weights]`: the model's, the base's without and with the adapter, and those two rounded."""
    # A base on the Hub is read by range.
    peeked = {name: LazyTensor(each.shape, each.dtype, each.peek) for name, each in base.tensors.items()}
    merged = with_adapter(replace(base, tensors=peeked), adapter, np.dtype("float32")).tensors
    places = Places({name: tensor.shape for name, tensor in model.tensors.items()})
    changed = [
        (name, place)
        for name, tensor in peeked.items()
        if merged.get(name, tensor) is not tensor
        and (place := places.get(name))
        and place.shape == tensor.shape
    ]
    for name, place in changed[:: max(1, math.ceil(len(changed) / _SAMPLED_TENSORS))]:
        count = min(peeked[name].size, _SAMPLED_WEIGHTS)
        found = model.tensors[place.tensor].peek(place.start, place.start + count)
        candidates = [tensors[name].read_flat(0, count) for tensors in (peeked, merged)]
        rounded = [values.astype(found.dtype) for values in candidates]
        yield np.stack([values.astype(np.float64) for values in (found, *candidates, *rounded)])
