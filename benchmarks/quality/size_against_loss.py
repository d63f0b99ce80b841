"""Size against KL from 3 to 8 bits: our two methods, mlx_lm.convert and llama.cpp, on the same tokens.

python -m benchmarks.quality.size_against_loss WORK_FOLDER TEXT [--tools NAME...] [--sizes 3.5 4.5]
    [--plot FILE.png]

Points are kept in WORK_FOLDER as they come, so a second run makes only those that are missing.
llama.cpp's importance matrix comes from our default calibration text.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import Any

import mlx_assay  # noqa: F401  (it gives MLX a tuned BLAS on Linux, and must come first)

# isort: split
import mlx_lm
from huggingface_hub import snapshot_download
from matplotlib.figure import Figure
from transformers import AutoTokenizer

from benchmarks.quality.scoring import Scorer, folder_weights
from mlx_assay.convert import convert
from mlx_assay.quantize.calibration.text import WINDOW, read_passages, token_windows

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRE_TOKENIZER = "smollm"
# Bits a weight of mlx_lm.convert's 3, 4, 5, 6 and 8 bits, with their scales and biases.
SIZES = (3.5, 4.5, 5.5, 6.5, 8.5)
# This model's rows do not divide by 256, so most tensors of the K and I mixes fall back to wider types.
GGUF_KINDS = (
    *("IQ4_NL pure", "Q4_0 pure", "Q5_0 pure", "Q5_1 pure"),
    *("IQ3_XXS", "IQ4_NL", "Q4_K_M", "Q5_K_M", "Q8_0"),
)
CALIBRATED, ROUNDED, MLX_LM, LLAMA_CPP = TOOLS = ("calibrated", "rtn", "mlx_lm.convert", "llama.cpp")
LABELS = {
    CALIBRATED: "mlx-assay --method calibrated --bpw",
    ROUNDED: "mlx-assay --bpw",
    MLX_LM: "mlx_lm.convert -q",
    LLAMA_CPP: "llama.cpp with an importance matrix",
}

Point = dict[str, Any]
Make = Callable[[], tuple[dict[str, Any], int]]


def download_source() -> Path:
    return Path(snapshot_download(SOURCE, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def makers(
    tool: str, sizes: list[float], source: Path, work: Path, names: list[str]
) -> Iterator[tuple[str, Make]]:
    """Each setting of a tool, with a function that gives its weights and their bytes."""

    def ours(size: float) -> Any:
        return folder_weights(convert(SOURCE, work / f"{tool}-{size}", method=tool, bpw=size).folder)

    def stock(bits: int) -> Any:
        folder = work / f"{tool}-{bits}"
        shutil.rmtree(folder, ignore_errors=True)
        with redirect_stdout(sys.stderr):
            mlx_lm.convert(str(source), folder, quantize=True, q_bits=bits, q_group_size=64)
        return folder_weights(folder)

    @cache
    def llama_cpp() -> Any:
        from benchmarks.quality.llama_cpp import LlamaCpp

        tokenizer = AutoTokenizer.from_pretrained(source)
        text = work / "calibration.txt"
        windows = token_windows(read_passages(None), tokenizer, WINDOW)
        text.write_text("".join(map(tokenizer.decode, windows)), encoding="utf-8")
        return LlamaCpp(source, text, work, PRE_TOKENIZER)

    if tool == MLX_LM:
        yield from ((f"{int(size)} bits", partial(stock, int(size))) for size in sizes)
    elif tool != LLAMA_CPP:
        yield from ((f"--bpw {size}", partial(ours, size)) for size in sizes)
    elif shutil.which("llama-quantize"):
        yield from ((kind, lambda kind=kind: llama_cpp().quantize(kind, names)) for kind in GGUF_KINDS)
    else:
        print(
            "llama-quantize is not on the PATH, so llama.cpp is left out. conda-forge has it.",
            file=sys.stderr,
        )


def table(points: list[Point]) -> str:
    rows = [
        f"| {point['tool']} | {point['setting']} | {point['bytes'] / 1e6:.1f} | {point['kl']:.3g} |"
        for point in sorted(points, key=lambda point: (TOOLS.index(point["tool"]), point["bytes"]))
    ]
    return "\n".join(["| Tool | Setting | MB | KL |", "|---|---|---|---|", *rows]) + "\n"


def plot(points: list[Point], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    for tool, marker in zip(TOOLS, "osD^", strict=True):
        if found := sorted((point["bytes"] / 1e6, point["kl"]) for point in points if point["tool"] == tool):
            # llama.cpp's kinds are not one series: some are larger and worse than others.
            line = "" if tool == LLAMA_CPP else "-"
            axes.plot(*zip(*found, strict=True), marker + line, label=LABELS[tool])
    axes.set(xlabel="Weights (MB)", ylabel="KL from the source (nats a token)", yscale="log", title=title)
    axes.grid(which="major", alpha=0.3)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("text", type=Path, help="what to score on, such as WikiText-2's test split")
    parser.add_argument("--tools", nargs="*", choices=TOOLS, default=TOOLS)
    parser.add_argument("--sizes", nargs="+", type=float, choices=SIZES, default=SIZES)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    kept = args.work / f"{args.text.stem}.json"
    points: list[Point] = json.loads(kept.read_text()) if kept.exists() else []
    source = download_source()
    scorer = Scorer(source, args.text) if args.tools else None
    for tool in args.tools:
        for setting, make in makers(tool, args.sizes, source, args.work, scorer.names):
            if not any((point["tool"], point["setting"]) == (tool, setting) for point in points):
                weights, size = make()
                points.append({"tool": tool, "setting": setting, "bytes": size, "kl": scorer.kl(weights)})
                kept.write_text(json.dumps(points, indent=1))
    (args.work / "quality.md").write_text(table(points))
    plot(points, SOURCE.partition("/")[2], args.plot or args.work / "quality.png")
    print(table(points), end="")


if __name__ == "__main__":
    main()
