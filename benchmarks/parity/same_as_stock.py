"""On real models: our tensors against mlx_lm.convert's, and what stock mlx-lm writes with our folder.

python -m benchmarks.parity.same_as_stock WORK_FOLDER
"""

import shutil
import sys
from pathlib import Path

from benchmarks.speed.conversion import HUB_INPUTS, source_for
from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert


def compare(ours: Path, theirs: Path) -> tuple[int, int]:
    """How many tensors have the same width in both, and how many of those the same bytes."""
    mine, stock = (open_checkpoint(folder).tensors for folder in (ours, theirs))
    alike = [
        name
        for name, tensor in mine.items()
        if name in stock and (tensor.shape, tensor.dtype) == (stock[name].shape, stock[name].dtype)
    ]
    return len(alike), sum(mine[name].read().tobytes() == stock[name].read().tobytes() for name in alike)


def main() -> None:
    import mlx_lm

    work = Path(sys.argv[1])
    ours, theirs = work / "ours", work / "theirs"
    print("| Model | Bits | Same width | Same bytes | Stock mlx-lm's reply |\n|---|--:|--:|--:|---|")
    for name in HUB_INPUTS:
        for bits in (4, 8):
            source = source_for(name, work)
            convert(source, ours, bits=bits)
            mlx_lm.convert(str(source), str(theirs), quantize=True, q_bits=bits)
            alike, equal = compare(ours, theirs)
            model, tokenizer = mlx_lm.load(str(ours))
            reply = mlx_lm.generate(model, tokenizer, "The capital of France is", max_tokens=6)
            print(f"| {name} | {bits} | {alike} | {equal} | {reply!r} |", flush=True)
            shutil.rmtree(ours)
            shutil.rmtree(theirs)


if __name__ == "__main__":
    main()
