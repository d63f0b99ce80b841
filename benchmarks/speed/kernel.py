"""Our affine kernel against mx.quantize on a CPU, in millions of weights a second.

python -m benchmarks.speed.kernel
"""

import os
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint.arrays import to_mlx
from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
from mlx_assay.convert.write.encode import PIECE_ELEMENTS
from mlx_assay.quantize.rtn import quantize
from mlx_assay.quantize.width import AFFINE_BITS, Width


def rates(weights: np.ndarray, width: Width) -> tuple[float, float]:
    array, pieces = to_mlx(weights), weights.reshape(-1, PIECE_ELEMENTS)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        ours = timeit.repeat(lambda: list(pool.map(partial(quantize, width=width), pieces)), number=1)
    theirs = timeit.repeat(
        lambda: mx.eval(mx.quantize(array, width.group_size, width.bits)), number=1, repeat=3
    )
    return weights.size / min(ours) / 1e6, weights.size / min(theirs) / 1e6


def main() -> None:
    mx.set_default_device(mx.cpu)
    weights = 0.02 * np.random.default_rng(0).standard_normal((16384, 4096), np.float32)
    print("| Source | Bits | Ours | mx.quantize | Ratio |\n|---|--:|--:|--:|--:|")
    for dtype, bits in [*(("bfloat16", bits) for bits in AFFINE_BITS), ("float16", 4), ("float32", 4)]:
        ours, theirs = rates(weights.astype(FLOAT_DTYPES[dtype]), Width(bits))
        print(f"| {dtype} | {bits} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.1f} |")


if __name__ == "__main__":
    main()
