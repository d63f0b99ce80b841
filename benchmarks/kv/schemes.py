"""KL of the known answers to outlier channels, on keys alone and on values alone.

python -m benchmarks.kv.schemes FOLDER TEXT

Every token is rounded, in groups of 64, so all schemes take the same bytes.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mlx_assay  # noqa: F401  (before mlx.core, for the tuned BLAS)

# isort: split
import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache

from mlx_assay.checkpoint.text import read_text
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.models import load_model
from mlx_assay.models.cpu_layers import expand_to_float32

Rounding = Callable[[mx.array], mx.array]
GROUP = 64


def along_channels(x: mx.array, bits: int) -> mx.array:
    return mx.dequantize(*mx.quantize(x, GROUP, bits), GROUP, bits)


def along_tokens(x: mx.array, bits: int) -> mx.array:
    return along_channels(x.swapaxes(2, 3), bits).swapaxes(2, 3)


def rotated(inner: Rounding) -> Rounding:
    return lambda x: mx.hadamard_transform(inner(mx.hadamard_transform(x)))


def centred(inner: Rounding) -> Rounding:
    """The offset is the mean of the very text: the best that a calibration could find."""
    return lambda x: inner(x - x.mean(2, keepdims=True)) + x.mean(2, keepdims=True)


def first_in_floats(inner: Rounding) -> Rounding:
    def rounding(x: mx.array) -> mx.array:
        rest = inner(mx.concatenate([x[:, :, 4:], x[:, :, -4:]], axis=2))
        return mx.concatenate([x[:, :, :4], rest[:, :, :-4]], axis=2)

    return rounding


class RoundedCache(KVCache):
    def __init__(self, side: str, rounding: Rounding) -> None:
        super().__init__()
        self.side, self.rounding = side, rounding

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return (self.rounding(keys), values) if self.side == "keys" else (keys, self.rounding(values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--bits", type=int, default=4)
    arguments = parser.parse_args()
    model = expand_to_float32(load_model(arguments.folder))
    text = read_text(arguments.text)[: 10 * arguments.tokens]
    ids = mx.array([load_tokenizer(arguments.folder).encode(text)[: arguments.tokens]])
    reference = nn.log_softmax(model(ids))
    channels, tokens = (partial(scheme, bits=arguments.bits) for scheme in (along_channels, along_tokens))
    schemes = {
        "along channels (mlx-lm)": channels,
        "along channels, first 4 in floats": first_in_floats(channels),
        "Hadamard, first 4 in floats": first_in_floats(rotated(channels)),
        "offset, first 4 in floats": first_in_floats(centred(channels)),
        "offset and Hadamard, first 4 in floats": first_in_floats(centred(rotated(channels))),
        "along tokens": tokens,
        "along tokens, first 4 in floats": first_in_floats(tokens),
        "along tokens and Hadamard, first 4 in floats": first_in_floats(rotated(tokens)),
    }
    print(f"{'':46}{'keys':>9}{'values':>9}")
    for name, rounding in schemes.items():
        losses = []
        for side in ("keys", "values"):
            scores = nn.log_softmax(model(ids, cache=[RoundedCache(side, rounding) for _ in model.layers]))
            losses.append((mx.exp(reference) * (reference - scores)).sum(-1).mean().item())
        print(f"{name:46}{losses[0]:9.4f}{losses[1]:9.4f}", flush=True)


if __name__ == "__main__":
    main()
