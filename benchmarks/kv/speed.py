"""Bytes, time and peak memory of a generation step on one layer's cache, against mlx-lm's caches.

python -m benchmarks.kv.speed [--tokens 8192] [--heads 32] [--kv-heads 8] [--size 128]
"""

import argparse
import statistics
import time
from typing import Any

import mlx_assay  # noqa: F401  (before mlx.core, for the tuned BLAS)

# isort: split
import mlx.core as mx
from mlx_lm.models.cache import KVCache

from mlx_assay.models.attention import attend
from mlx_assay.quantize.kv import Setting
from mlx_assay.quantize.kv.layers import packed_from


def step(cache: Any, queries: mx.array, token: mx.array) -> tuple[float, int]:
    """Seconds, and the bytes that it takes beyond the cache."""
    held = mx.get_active_memory()
    mx.reset_peak_memory()
    start = time.perf_counter()
    mx.eval(attend(mx.array(queries), token, token, cache, scale=0.1, mask=None))
    return time.perf_counter() - start, mx.get_peak_memory() - held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("tokens", 8192), ("heads", 32), ("kv-heads", 8), ("size", 128)):
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = parser.parse_args()
    # As `generate` computes.
    dtype = mx.float32 if mx.default_device() == mx.cpu else mx.bfloat16
    tokens = mx.random.normal((1, sizes.kv_heads, sizes.tokens, sizes.size), dtype)
    queries, token = mx.random.normal((1, sizes.heads, 1, sizes.size), dtype), tokens[:, :, :1]
    floats = KVCache()
    floats.update_and_fetch(tokens, tokens)
    caches = {"floats": floats}
    for bits in (8, 4):
        caches[f"mlx-lm, {bits} bits"] = floats.to_quantized(64, bits)
        caches[f"ours, {bits} bits"] = packed_from(floats, Setting((bits,), (bits,), dtype="bfloat16"))
    print(f"{'':16}{'cache MB':>10}{'ms a step':>11}{'peak MB more':>14}")
    for name, cache in caches.items():
        seconds, peaks = zip(*(step(cache, queries, token) for _ in range(15)), strict=True)
        figures = (cache.nbytes / 1e6, 1e3 * statistics.median(seconds), statistics.median(peaks) / 1e6)
        print(f"{name:16}{figures[0]:10.1f}{figures[1]:11.1f}{figures[2]:14.1f}")


if __name__ == "__main__":
    main()
