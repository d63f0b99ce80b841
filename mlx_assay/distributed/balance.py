"""Cut a model into layer ranges so that no machine is fuller than it must be."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from mlx_assay.errors import InputError
from mlx_assay.models.layer_range import LayerRange, is_tied, layer_of

MAX_PARTS = 256


def balanced_ranges(sizes: Mapping[str, int], depth: int, capacities: Sequence[float]) -> list[LayerRange]:
    """One range for each capacity, for tensors of these bytes. The fullest is as empty as it can be."""
    if len(capacities) > depth:
        raise InputError(
            f"The model has {depth} layers, too few for {len(capacities)} parts. Use at most {depth}."
        )
    tied, layers = is_tied(sizes), [0] * depth
    for name, size in sizes.items():
        if (layer := layer_of(name)) is not None:
            layers[min(layer, depth - 1)] += size
        else:
            for end in {0, depth - 1}:
                layers[end] += size * LayerRange(range(end, end + 1), depth).holds(name, tied)
    ends = np.array([0, *accumulate(layers)], np.float64)
    # `held[start, stop]` is the bytes of those layers.
    held = np.where(np.tri(depth + 1, dtype=bool), np.inf, ends - ends[:, None])

    fullest = _first_row(depth)
    for capacity in capacities:
        fullest = np.maximum(fullest[:, None], held / capacity).min(0)
    # Of the cuts that are no fuller than that, take the most even.
    cost, starts = _first_row(depth), []
    for capacity in capacities:
        costs = cost[:, None] + np.where(held / capacity <= fullest[depth], held**2 / capacity, np.inf)
        cost = costs.min(0)
        starts.append(costs.argmin(0))
    cuts = [depth]
    for start_for_stop in reversed(starts):
        cuts.insert(0, int(start_for_stop[cuts[0]]))
    return [LayerRange(range(start, stop), depth) for start, stop in pairwise(cuts)]


def _first_row(depth: int) -> np.ndarray:
    """With no part yet, only a cut at layer 0 can be reached."""
    return np.array([0, *[np.inf] * depth])
