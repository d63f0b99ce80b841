"""Tokens a second of `mlx-assay generate` and `mlx_lm.generate` on 4-bit SmolLM2-135M, as each reports them.

python -m benchmarks.speed.generation
"""

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from mlx_assay.convert import convert

PROMPT, TOKENS, REPEATS = "Why is the sky blue?", 32, 3
RATES = {
    "mlx-assay": (["generate"], r"Prompt: .*, ([\d.]+) a second. Reply: .*, ([\d.]+) a second"),
    "mlx_lm.generate": (["--model"], r"Prompt: .*, ([\d.]+) tokens-per-sec\nGeneration: .*, ([\d.]+) tokens"),
}


def rates(tool: str, folder: Path) -> tuple[float, float]:
    """For the prompt and for the reply."""
    words, pattern = RATES[tool]
    command = [Path(sys.executable).with_name(tool), *words, folder, "--prompt", PROMPT]
    result = subprocess.run([*command, f"--max-tokens={TOKENS}"], capture_output=True, text=True, check=True)
    [(prompt, reply)] = re.findall(pattern, result.stdout + result.stderr)
    return float(prompt), float(reply)


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        folder = convert("HuggingFaceTB/SmolLM2-135M-Instruct", Path(work, "model"), bits=4).folder
        rounds = [{tool: rates(tool, folder) for tool in RATES} for _ in range(REPEATS)]
    print("| Tool | Prompt (range) | Reply (range) |\n|---|--:|--:|")
    for tool in RATES:
        columns = zip(*(measured[tool] for measured in rounds), strict=True)
        cells = [f"{statistics.median(runs):.1f} ({min(runs):.1f}–{max(runs):.1f})" for runs in columns]
        print(f"| {tool} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
