"""Peak memory of a calibration at one and at ten times the layers, on a random model as wide as SmolLM2-135M.

python -m benchmarks.calibration_memory WORK_FOLDER
"""

import argparse
import shutil
import sys
from pathlib import Path

import torch

from benchmarks.speed import measure
from tests import tiny

WIDTHS = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    work = parser.parse_args().work
    work.mkdir(parents=True, exist_ok=True)
    # Little text keeps activations from hiding any growth in what is kept for each layer.
    text = work / "text.txt"
    text.write_text(" ".join(map(str, range(550))))
    print("| Layers | Seconds | Peak RSS (MB) |\n|---|---|---|")
    for layers in (2, 20):
        source, output = work / f"source-{layers}", work / f"output-{layers}"
        tiny.save_model(source, dtype=torch.bfloat16, num_hidden_layers=layers, **WIDTHS)
        shutil.rmtree(output, ignore_errors=True)
        flags = ["--bits", 4, "--method", "calibrated", "--calibration", text, "--no-verify"]
        seconds, peak = measure([sys.executable, "-m", "mlx_assay", "convert", source, "-o", output, *flags])
        print(f"| {layers} | {seconds:.0f} | {peak / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
