"""Whether `verify` passes a model in just those dtypes in which stock mlx-lm keeps its perplexity.

python -m benchmarks.parity.dtypes WORK [--source EleutherAI/pythia-70m] [--dtypes bfloat16 ...]

The oracle is mlx-lm, untouched and with the whole model in memory, beside transformers in float32.
"""

import argparse
import math
from pathlib import Path

import mlx_assay  # noqa: F401  (before mlx.core, for the tuned BLAS)

# isort: split
import mlx.core as mx
import mlx.nn as nn
import torch
import transformers
from mlx_lm import load

from mlx_assay.convert import convert
from mlx_assay.tasks.text import built_in_windows
from mlx_assay.verify import verify

MOST_RISE = 0.05


def source_perplexity(source: str, windows: list[list[int]]) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        losses = [model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item() for ids in windows]
    return _perplexity(losses, windows)


def stock_perplexity(folder: Path, windows: list[list[int]]) -> float:
    model, *_ = load(str(folder))
    losses = [
        nn.losses.cross_entropy(model(ids[None])[0, :-1].astype(mx.float32), ids[1:]).mean().item()
        for ids in map(mx.array, windows)
    ]
    return _perplexity(losses, windows)


def _perplexity(losses: list[float], windows: list[list[int]]) -> float:
    counts = [len(ids) - 1 for ids in windows]
    return math.exp(sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--source", default="EleutherAI/pythia-70m")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.source)
    windows = [probe.ids.tolist() for probe in built_in_windows(tokenizer, 2048)]
    right, is_sound, advised, faults = source_perplexity(args.source, windows), {}, set(), []
    print(f"The source's perplexity is {right:.2f}.")
    for dtype in args.dtypes:
        folder = args.work / f"{Path(args.source).name}-{dtype}"
        if not folder.exists():
            convert(args.source, folder, dtype=dtype)
        report, perplexity = verify(folder), stock_perplexity(folder, windows)
        is_sound[dtype] = abs(perplexity / right - 1) <= MOST_RISE
        advised |= {advice.flags[-1] for advice in report.advice}
        faults += [f"{dtype} passes wrongly"] * (report.passed and not is_sound[dtype])
        print(f"{dtype}: perplexity {perplexity:.2f} in stock mlx-lm. {report.verdict}", flush=True)
    faults += [f"{dtype} is advised wrongly" for dtype in advised if not is_sound.get(dtype, True)]
    if faults:
        raise SystemExit("; ".join(faults))


if __name__ == "__main__":
    main()
