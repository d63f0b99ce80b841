"""KL and bytes of profiled caches and of others, on texts that `kv profile` did not see.

mlx-assay kv profile FOLDER --max-kl 0.01 && cp FOLDER/kv-profile.json 0.01.json
python -m benchmarks.kv.quality FOLDER TEXT... --profile 0.01.json [--kv-bits 4] [--stock-bits 4]

Every token is scored as if it were generated, so that none gains from a prompt read in floats.
"""

import argparse
from pathlib import Path
from typing import Any

import mlx_assay  # noqa: F401  (before mlx.core, for the tuned BLAS)

# isort: split
import mlx.nn as nn

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.checkpoint.text import read_json, read_text
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.models.assembly import lazy_model
from mlx_assay.models.cpu_layers import tune_for_device
from mlx_assay.quantize.kv import Setting, make_cache, setting_for
from mlx_assay.quantize.kv.profile.loss import FloatRun, rounded_as_stock
from mlx_assay.quantize.kv.profile.search import Sizes
from mlx_assay.quantize.kv.setting import float_dtype


def empty_cache(model: nn.Module, chosen: Setting | int, dtype: str) -> list[Any]:
    """A number is a width of mlx-lm's."""
    if isinstance(chosen, int):
        return rounded_as_stock(make_cache(model), chosen, 64, dtype)
    return make_cache(model, chosen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, default=2048)
    for flag, kind in (("--profile", Path), ("--kv-bits", int), ("--stock-bits", int)):
        parser.add_argument(flag, type=kind, nargs="+", default=[])
    given = parser.parse_args()
    checkpoint = open_checkpoint(given.folder)
    model, dtype = tune_for_device(lazy_model(checkpoint)), float_dtype(checkpoint)
    tokenizer, sizes = load_tokenizer(checkpoint.folder()), Sizes.of(model, dtype, given.tokens)
    caches: dict[str, Any] = {f"mlx-lm, {bits} bits": bits for bits in given.stock_bits}
    caches |= {f"{bits} bits": setting_for(checkpoint, bits) for bits in given.kv_bits}
    caches |= {path.name: Setting.parse(read_json(path)["setting"]) for path in given.profile}
    print(f"{'':40}{'bytes':>12}{'KL':>10}{'2nd quarter':>13}{'2nd half':>10}")
    for path in given.texts:
        ids = tokenizer.encode(read_text(path)[: 20 * given.tokens], verbose=False)[: given.tokens]
        run = FloatRun(model, [ids])
        for name, chosen in caches.items():
            [kl], _ = run.compare(empty_cache(model, chosen, dtype))
            size = sizes.stock(chosen) if isinstance(chosen, int) else sizes.total(chosen)
            early, late = kl[len(kl) // 4 : len(kl) // 2].mean(), kl[len(kl) // 2 :].mean()
            label = f"{path.name} ({len(ids)}), {name}"
            print(f"{label:40}{size:12,}{kl.mean():10.5f}{early:13.5f}{late:10.5f}", flush=True)


if __name__ == "__main__":
    main()
