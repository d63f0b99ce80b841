"""Train an adapter on a real model, kill the run half-way, and let it resume.

Usage: python -m benchmarks.quality.adapter_training MLX_FOLDER TEXT_FILE SCRATCH_FOLDER
"""

import json
import subprocess
import sys
import time
from pathlib import Path

CHARACTERS = 20_000
SETTINGS = ("--steps", "20", "--batch-size", "1", "--max-length", "128", "--learning-rate", "3e-4")


def main(model: str, text: str, scratch: str) -> None:
    data, output = Path(scratch, "text.txt"), Path(scratch, "adapter")
    data.parent.mkdir(parents=True)
    data.write_text(Path(text).read_text()[:CHARACTERS])
    command = [sys.executable, "-m", "mlx_assay", "adapter", "train", model, *SETTINGS, "--json"]
    command += ["--data", str(data), "-o", str(output)]
    started = time.monotonic()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        for line in first.stderr or ():
            print(line, end="", flush=True)
            if line.startswith("Step 10:"):
                first.kill()
    print(f"Killed (status {first.returncode}); the output exists: {output.exists()}", flush=True)
    losses = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["validation"]
    print(f"Validation loss {losses[0][1]:.3f} -> {losses[-1][1]:.3f}, in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
