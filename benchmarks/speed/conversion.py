"""Time 4-bit conversion beside its peers, each as a whole process, in turn, from a warm file cache.

python -m benchmarks.speed.conversion WORK_FOLDER [--inputs ...] [--tools ...] [--repeats 3] [--cold]
    [--plot FILE]

The work folder keeps the last race on each input, and the table shows them all.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import gguf
import numpy as np
import psutil
from huggingface_hub import snapshot_download

from benchmarks.quality.llama_cpp import add_sizes
from benchmarks.speed.random_phi import save_random_phi
from mlx_assay.convert.api import plan_job
from mlx_assay.convert.options import Options

HUB_INPUTS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite-1b-a400m": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
RANDOM_INPUTS = {
    "Phi-3.5-mini-x2": ("phi3", 2),
    "Phi-3.5-mini-x20": ("phi3", 20),
    "Phi-3.5-MoE-x1": ("phimoe", 1),
    "Phi-3.5-MoE-x10": ("phimoe", 10),
}
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    "phi3": gguf.MODEL_ARCH.PHI3,
    "phimoe": gguf.MODEL_ARCH.PHIMOE,
}
OURS = "mlx-assay"
TOOLS = (OURS, "mlx_lm.convert", "llama-quantize", "floor")
# A child starts with its parent's peak RSS, so a small process starts the one that is measured.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass
class Run:
    input: str
    source_bytes: int
    tool: str
    seconds: float
    peak_bytes: int
    output_bytes: int


def measure(command: list[object]) -> tuple[float, int]:
    """Wall seconds and peak resident bytes."""
    result = subprocess.run(
        [sys.executable, "-c", _MEASURE, *map(str, command)], capture_output=True, text=True
    )
    if result.returncode:
        raise SystemExit(f"{command} failed:\n{result.stderr[-2000:]}")
    seconds, peak = result.stdout.split()
    return float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024)


def size_of(path: Path) -> int:
    files = path.glob("model*.safetensors") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)


def _weight_files(path: Path) -> list[Path]:
    return list(path.glob("*.safetensors")) if path.is_dir() else [path]


def warm(path: Path) -> None:
    subprocess.run(["cat", *_weight_files(path)], stdout=subprocess.DEVNULL)


def evict(path: Path) -> None:
    for file in _weight_files(path):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def source_for(name: str, work: Path) -> Path:
    if name in RANDOM_INPUTS:
        return save_random_phi(work / name, *RANDOM_INPUTS[name])
    return Path(snapshot_download(HUB_INPUTS[name], allow_patterns=["*.json", "*.txt", "model*.safetensors"]))


def write_gguf(source: Path, output: Path) -> None:
    """The bfloat16 tensors as GGUF, for llama-quantize. The file has no tokenizer, and does not run."""
    job = plan_job(source, None, Options())
    config = job.plan.config
    architecture = _ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(output, gguf.MODEL_ARCH_NAMES[architecture])
    add_sizes(writer, config)
    if experts := config.get("num_local_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_logit_scale(config.get("logits_scaling", 1.0))
    for tensor in job.plan.tensors:
        name = tensor.name.replace("block_sparse_moe.switch_mlp", "mlp.experts")
        writer.add_tensor_info(
            names.get_name(name, try_suffixes=(".weight", ".bias")),
            tensor.shape,
            np.dtype("float16"),
            tensor.nbytes,
            raw_dtype=gguf.GGMLQuantizationType.BF16,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in job.plan.tensors:
        writer.write_tensor_data(job.weights[tensor.name].read().view(np.uint16))
    writer.close()


def race(name: str, tools: list[str], repeats: int, work: Path, *, cold: bool) -> list[Run]:
    source, output, gguf_file = source_for(name, work), work / "output", work / f"{name}.gguf"
    fits_memory = size_of(source) <= psutil.virtual_memory().total
    if not fits_memory:
        print(f"Skipping the peers on {name}, which is larger than this machine's memory.", file=sys.stderr)
        tools = [tool for tool in tools if tool in (OURS, "floor")]
    if "llama-quantize" in tools and not gguf_file.exists():
        write_gguf(source, gguf_file)
    programs, floor = Path(sys.executable).parent, Path(__file__).with_name("floor.py")
    commands: dict[str, list[object]] = {
        OURS: [programs / OURS, "convert", source, "--bits", 4, "--no-verify", "-o", output],
        "mlx_lm.convert": [programs / "mlx_lm.convert", "--hf-path", source, "-q", "--mlx-path", output],
        "llama-quantize": ["llama-quantize", "--pure", gguf_file, output, "Q4_0", os.cpu_count()],
    }
    runs: list[Run] = []
    for tool in tools * repeats:
        os.sync()
        weights = gguf_file if tool == "llama-quantize" else source
        if cold:
            evict(weights)
        elif fits_memory:
            warm(weights)
        command = commands.get(tool) or [sys.executable, floor, source, output, runs[0].output_bytes]
        runs.append(Run(name, size_of(source), tool, *measure(command), size_of(output)))
        shutil.rmtree(output) if output.is_dir() else output.unlink()
    return runs


def grouped(runs: list[Run]) -> dict[tuple[str, str], list[Run]]:
    groups: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        groups.setdefault((run.input, run.tool), []).append(run)
    return groups


def plot(runs: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    groups, names = grouped(runs), list(dict.fromkeys(run.input for run in runs))
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, label, value in (
        (panels[0], "Seconds", lambda run: run.seconds),
        (panels[1], "Peak RSS, MB", lambda run: run.peak_bytes / 1e6),
    ):
        for place, tool in enumerate(TOOLS):
            rows = [row for row, name in enumerate(names) if (name, tool) in groups]
            medians = [statistics.median(map(value, groups[names[row], tool])) for row in rows]
            axes.plot(medians, rows, "oDs|"[place], markersize=8, label=tool)
        axes.set(xlabel=label, xscale="log", yticks=range(len(names)), yticklabels=names)
        axes.grid(alpha=0.3)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(TOOLS))
    figure.savefig(path, dpi=110)


def table(runs: list[Run]) -> str:
    lines = [
        "| Input | Tool | Seconds (range) | ÷ ours | Peak RSS, MB | Output, MB |",
        "|---|---|--:|--:|--:|--:|",
    ]
    groups = grouped(runs)
    for (name, tool), group in groups.items():
        seconds = [run.seconds for run in group]
        ratio = statistics.median(seconds) / statistics.median(run.seconds for run in groups[name, OURS])
        label = f"{name}, {group[0].source_bytes / 1e9:.1f} GB" if tool == OURS else ""
        lines.append(
            f"| {label} | {tool} | {statistics.median(seconds):.2f} ({min(seconds):.2f}–{max(seconds):.2f}) "
            f"| {ratio:.2f} | {max(run.peak_bytes for run in group) / 1e6:,.0f} "
            f"| {group[0].output_bytes / 1e6:,.0f} |"
        )
    return "\n".join(lines)


def main() -> None:
    inputs = [*HUB_INPUTS, *RANDOM_INPUTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--inputs", nargs="*", choices=inputs, default=inputs)
    parser.add_argument("--tools", nargs="*", choices=TOOLS[1:], default=TOOLS[1:])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="read the source from the disk (Linux only)")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    tools = [OURS, *arguments.tools]
    if "llama-quantize" in tools and not shutil.which("llama-quantize"):
        print(
            "Skipping llama-quantize, which is not on PATH. conda-forge's llama.cpp has it.", file=sys.stderr
        )
        tools.remove("llama-quantize")
    arguments.work.mkdir(parents=True, exist_ok=True)
    suffix = ".cold.json" if arguments.cold else ".json"
    for name in arguments.inputs:
        raced = race(name, tools, arguments.repeats, arguments.work, cold=arguments.cold)
        (arguments.work / f"{name}{suffix}").write_text(json.dumps([asdict(run) for run in raced], indent=1))
    kept = [file for name in inputs if (file := arguments.work / f"{name}{suffix}").exists()]
    runs = [Run(**run) for file in kept for run in json.loads(file.read_text())]
    if arguments.plot:
        plot(runs, arguments.plot)
    print(table(runs))


if __name__ == "__main__":
    main()
