"""Trace calibration's and budgets' PyTorch calls at a vocabulary of 152,000, and extrapolate their sizes.

Each line of ours is traced at two hidden sizes, which shows the power of the hidden size that it grows by.
"""

import math
import tempfile
from unittest import mock

import torch

from mlx_assay.devices.torch_gpu import MPS_ELEMENTS
from mlx_assay.quantize import gptq
from tests import tiny
from tests.devices.tracing import Trace, lacks_mps, traced

VOCABULARY, TOKENS, HEAD_SIZE = 152_000, 512, 16
NARROW, WIDER = 64, 128
# Qwen2.5's 7B and 72B.
REAL = (3584, 8192)


def trace_at(hidden: int) -> Trace:
    heads = hidden // HEAD_SIZE
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 2, "vocab_size": VOCABULARY}
    # A GPU rounds all of a slab's rows at once.
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(gptq, "_CACHED_ROWS", MPS_ELEMENTS):
        return traced(tiny.save_model(folder, "qwen2", tie_word_embeddings=True, **sizes), TOKENS)


def main() -> None:
    narrow, wider = trace_at(NARROW), trace_at(WIDER)
    operations = narrow.operations | wider.operations
    print(f"{len(operations)} operations, of which MPS lacks {sum(map(lacks_mps, operations))}")
    print(f"float64: {'yes' if torch.float64 in narrow.dtypes | wider.dtypes else 'no'}")
    powers = {
        line: max(0, math.ceil(math.log(size / max(narrow.largest[line], 1), WIDER / NARROW) - 0.1))
        for line, size in wider.largest.items()
        if size
    }
    for hidden in (WIDER, *REAL):
        sizes = {line: wider.largest[line] * (hidden / WIDER) ** power for line, power in powers.items()}
        line = max(sizes, key=sizes.__getitem__)
        print(f"hidden size {hidden}: {sizes[line] / MPS_ELEMENTS:.3f} of 2^31 elements, at {line}")


if __name__ == "__main__":
    main()
