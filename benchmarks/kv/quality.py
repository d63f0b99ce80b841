"""KL and bytes of our caches and of mlx-lm's, on a text that `kv profile` did not see.

mlx-assay kv profile FOLDER --kv-bits 4 --context 2048
python -m benchmarks.kv.quality FOLDER TEXT

Every token is scored as if it were generated, so that none gains from a prompt read in floats.
"""

import argparse
from pathlib import Path

import mlx_assay  # noqa: F401  (before mlx.core, for the tuned BLAS)

# isort: split
import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.checkpoint.text import read_text
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.models.assembly import lazy_model
from mlx_assay.models.cpu_layers import tune_for_device
from mlx_assay.quantize.kv import make_cache, setting_for
from mlx_assay.quantize.kv.files.canonical import cast
from mlx_assay.quantize.kv.profile.loss import FloatRun, stock_cache
from mlx_assay.quantize.kv.setting import float_dtype


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--windows", type=int, default=1)
    arguments = parser.parse_args()
    checkpoint = open_checkpoint(arguments.folder)
    model, dtype = tune_for_device(lazy_model(checkpoint)), float_dtype(checkpoint)
    text, tokenizer = read_text(arguments.text), load_tokenizer(checkpoint.folder())
    settings = {f"{bits} bits": setting_for(checkpoint, bits) for bits in (8, 4)}
    settings["profiled"] = setting_for(checkpoint)
    losses: dict[str, list[np.ndarray]] = {}
    sizes = {}
    for window in range(arguments.windows):
        start = window * len(text) // arguments.windows
        ids = tokenizer.encode(text[start : start + 20 * arguments.tokens], verbose=False)
        run = FloatRun(model, ids[: arguments.tokens])
        for name in ("mlx-lm, 4 bits", *settings):
            cache = (
                make_cache(model, settings[name]) if name in settings else stock_cache(model, 4, 64, dtype)
            )
            losses.setdefault(name, []).append(run.compare(cache)[0])
            if name not in settings:
                cache = [cast(layer, getattr(mx, dtype)) for layer in cache]
                for layer in cache:
                    layer.state = (*layer.keys_and_values(), layer.offset)
                cache = [layer.to_quantized(64, 4) for layer in cache]
            sizes[name] = sum(layer.nbytes for layer in cache)
    print(f"{'':16}{'bytes':>12}{'KL':>10}{'ratio':>8}{'later half':>12}")
    for name, windows in losses.items():
        kl = np.stack(windows)
        ratio, late = kl.mean() / np.mean(losses["mlx-lm, 4 bits"]), kl[:, kl.shape[1] // 2 :].mean()
        print(f"{name:16}{sizes[name]:12,}{kl.mean():10.5f}{ratio:8.3f}{late:12.5f}")


if __name__ == "__main__":
    main()
