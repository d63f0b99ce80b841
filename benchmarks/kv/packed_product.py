"""Hold a quantized cache's products through `quantized_matmul` against those with its expanded tokens.

It runs on MLX's default device, so on a GPU it names the shapes at which that device's kernels go wrong.
"""

import itertools
from collections.abc import Iterator
from unittest import mock

import mlx.core as mx
import numpy as np

from mlx_assay.devices.mlx_gpu import draw
from mlx_assay.quantize.kv.store import Store
from mlx_assay.quantize.width import AFFINE_BITS, AFFINE_GROUPS

HEAD_SIZES, GROUPS, ROWS = (32, 64, 80, 96, 128), (1, 2, 3, 9), (1, 2, 3, 4, 5, 9, 33)
DTYPES = (mx.float32, mx.bfloat16, mx.float16)
TOLERANCE = 1e-4


def forms(store: Store) -> Iterator[tuple[str, Store]]:
    """Each way in which a cache slices or copies its codes."""
    yield "whole", store
    yield "slid", store.evict(5, 4)
    yield "reordered", store.select(mx.array([1, 0, 1]))
    if store.packed > store.group_size:
        yield "slid past a group", store.evict(store.group_size + 5, 4)
        yield "cut", store.cut(store.group_size + 9)


def error(store: Store, rows: int) -> float:
    batch, heads, _, size = store.tail.shape
    # Both are strided, as slices of queries and of softmax weights are.
    queries = draw(batch, rows, heads, size).swapaxes(1, 2)
    weights = draw(batch, heads, rows, len(store) + 1)[..., :-1]
    results = []
    for way, device in (("metal", mx.default_device()), ("cpu", mx.cpu)):
        with mock.patch.object(Store, "way", way), mx.stream(device):
            results.append([np.array(store.scores(queries)), np.array(store.mix(weights))])
    return max(float(np.abs(a - b).max() / np.abs(b).max()) for a, b in zip(*results, strict=True))


def main() -> None:
    errors, row_counts = [], itertools.cycle(ROWS)
    for number, (bits, group_size, size, groups) in enumerate(
        itertools.product(AFFINE_BITS, AFFINE_GROUPS, HEAD_SIZES, GROUPS)
    ):
        tokens = draw(2, 2, groups * group_size + 9, size).astype(DTYPES[number % 3])
        empty = Store.like(tokens, bits, group_size, rotated=number % 7 < 2)
        packed = empty.append(tokens[:, :, :4], 4).append(tokens[:, :, 4:], 0).pack(2)
        for (form, store), rows in zip(forms(packed), row_counts, strict=False):
            case = f"{bits}/{group_size}, heads of {size}, {store.packed} tokens, {form}, {rows} rows"
            try:
                errors.append(error(store, rows))
            except RuntimeError as refusal:
                print(f"{case}: {refusal}")
                continue
            if not errors[-1] <= TOLERANCE:
                print(f"{case}: off by {errors[-1]:.2g} of the largest value")
    print(f"{len(errors):,} cases on {mx.default_device()}, off by at most {np.max(errors):.1g}")


if __name__ == "__main__":
    main()
