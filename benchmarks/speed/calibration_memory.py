"""Peak memory of a calibration at one and at ten times the layers, on random models as wide as SmolLM2-135M.

python -m benchmarks.speed.calibration_memory WORK_FOLDER
"""

import argparse
import shutil
import sys
from itertools import product
from pathlib import Path

import torch

from benchmarks.speed.conversion import measure
from mlx_assay.convert.options import EFFORTS
from tests import tiny

ATTENTION = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
MODELS = {
    "llama": {"intermediate_size": 1536},
    "mixtral": {"intermediate_size": 192, "num_local_experts": 16, "num_experts_per_tok": 4},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    work = args.work
    work.mkdir(parents=True, exist_ok=True)
    # Little text keeps activations from hiding any growth in what is kept for each layer.
    text = work / "text.txt"
    text.write_text(" ".join(map(str, range(550))))
    print("| Model | Effort | Layers | Seconds | Peak RSS (MB) |\n|---|---|---|---|---|")
    for model, layers in product(args.models, (2, 20)):
        source, output = work / f"{model}-{layers}", work / "output"
        sizes = {"num_hidden_layers": layers, **ATTENTION, **MODELS[model]}
        tiny.save_model(source, model, dtype=torch.bfloat16, **sizes)
        for effort in EFFORTS:
            shutil.rmtree(output, ignore_errors=True)
            flags = ["--bits", 4, "--effort", effort, "--calibration", text, "--no-verify"]
            seconds, peak = measure(
                [sys.executable, "-m", "mlx_assay", "convert", source, "-o", output, *flags]
            )
            print(f"| {model} | {effort} | {layers} | {seconds:.0f} | {peak / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
