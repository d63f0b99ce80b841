"""What each step of calibration is worth: KL at 4 bits with that one step left out.

python -m benchmarks.quality.calibration_steps WORK_FOLDER TEXT... [--source FOLDER]

Each row is a whole calibration. Score on text that is kept for tuning, such as WikiText-2's validation split.
"""

import argparse
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import mlx_assay  # noqa: F401  (it gives MLX a tuned BLAS on Linux, and must come first)

# isort: split
import torch

from benchmarks.quality.scoring import Scorer, folder_weights
from benchmarks.quality.size_against_loss import download_source
from mlx_assay.convert import calibrated, convert
from mlx_assay.quantize import asymmetric, gptq, grids
from mlx_assay.quantize.calibration.effort import EFFORTS, NORMAL
from mlx_assay.quantize.calibration.text import token_windows
from mlx_assay.quantize.hessian import INPUT_DAMPING

WINDOWS = 16


def full_range(weights: torch.Tensor, shares: torch.Tensor, *_: object) -> tuple[torch.Tensor, ...]:
    low, high = weights.aminmax(dim=1, keepdim=True)
    scales, biases = (part.bfloat16().float() for part in ((high - low) / 15, low))
    return grids._round_columns(grids.places_on(weights, scales, biases), shares, 15), scales, biases


LEFT_OUT = {
    "nothing": nullcontext(),
    "feedback between columns": patch.object(
        asymmetric, "INPUT_DAMPING", INPUT_DAMPING._replace(sampling=1e4)
    ),
    "the search for each group's grid": patch.object(gptq, "round_group", full_range),
    "feedback between rows": patch.dict(EFFORTS, normal=NORMAL._replace(row_blocks=(1,))),
    "the correction": patch.object(asymmetric, "CORRECTION", 0),
    "the residual stream's part in the correction": patch.object(asymmetric, "find_writers", lambda *_: {}),
    "half of the text": patch.object(calibrated, "token_windows", lambda *given: token_windows(*given)[::2]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--source", type=Path, help="a Llama checkpoint, in place of SmolLM2-135M-Instruct")
    args = parser.parse_args()
    source, output = args.source or download_source(), args.work / "model"
    scorers = [Scorer(source, text, WINDOWS) for text in args.texts]
    print(f"| Left out | {' | '.join(text.stem for text in args.texts)} |\n|---|{'---|' * len(scorers)}")
    for step, change in LEFT_OUT.items():
        shutil.rmtree(output, ignore_errors=True)
        with change:
            convert(source, output, bits=4, method="calibrated")
        weights, _ = folder_weights(output)
        print(f"| {step} | {' | '.join(f'{scorer.kl(weights):.3f}' for scorer in scorers)} |", flush=True)


if __name__ == "__main__":
    main()
