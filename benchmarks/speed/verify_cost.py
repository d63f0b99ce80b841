"""The time and memory of `verify`, whole process, beside plain transformers on the same tokens.

python -m benchmarks.speed.verify_cost WORK [time] [memory] [layers]

Memory is that of the command and the stock runtime's process together.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from time import perf_counter, sleep

import psutil

from benchmarks.speed.conversion import measure, warm
from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.convert import convert
from mlx_assay.tasks.text import built_in_windows

ROUNDS = 3
_PLAIN = """
import json, sys, torch, transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.no_grad():
    for ids in json.loads(sys.argv[2]):
        model(torch.tensor([ids])).logits
"""


def verified(source: str | Path, folder: Path, bits: int = 4) -> tuple[float, int]:
    if not folder.exists():
        convert(source, folder, bits=bits)
    warm(folder)
    return measure_tree([sys.executable, "-m", "mlx_assay", "verify", str(folder), "--max-kl", "100"])


def measure_tree(command: list[str]) -> tuple[float, int]:
    """Wall seconds, and the peak of the resident bytes of a process and its children, sampled at 100 Hz."""
    with tempfile.TemporaryFile() as output:
        start, peak, family = perf_counter(), 0, []
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        for tick in count():
            if process.poll() is not None:
                break
            with suppress(psutil.Error):
                if tick % 50 == 0:
                    family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            sleep(0.01)
        seconds = perf_counter() - start
        if process.returncode:
            output.seek(0)
            raise SystemExit(f"{command} failed:\n{output.read().decode()[-2000:]}")
    return seconds, peak


def time(work: Path) -> None:
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    checkpoint = open_checkpoint(source)
    checkpoint.download()
    windows = [probe.ids.tolist() for probe in built_in_windows(load_tokenizer(checkpoint.folder()), 8192)]
    for _ in range(ROUNDS):
        shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "mlx-assay"), ignore_errors=True)
        warm(checkpoint.folder())
        plain, _ = measure([sys.executable, "-c", _PLAIN, checkpoint.folder(), json.dumps(windows)])
        seconds, peak = verified(source, work / "smol-4")
        print(
            f"verify {seconds:.1f} s, {peak / 1e6:.0f} MB; plain {plain:.1f} s: {seconds / plain:.2f} times"
        )
    print(f"a second folder: {verified(source, work / 'smol-8', 8)[0]:.1f} s")


def memory(work: Path) -> None:
    seconds, peak = verified("ibm-granite/granite-3.1-1b-a400m-instruct", work / "granite-4")
    print(f"granite: {seconds:.0f} s, peak RSS {peak / 1e6:.0f} MB")


def layers(work: Path) -> None:
    from tests import tiny

    for depth in (3, 30):
        source = work / f"layers-{depth}"
        if not source.exists():
            tiny.save_model(source, num_hidden_layers=depth, hidden_size=512, intermediate_size=1024)
        print(f"{depth} layers: peak RSS {verified(source, work / f'layers-{depth}-4')[1] / 1e6:.0f} MB")


def main() -> None:
    parts = {part.__name__: part for part in (time, memory, layers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as cache:
            # An empty cache of reference results, with the user's Hub files and fonts.
            home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            os.environ.setdefault("HF_HOME", str(home / "huggingface"))
            os.environ.setdefault("MPLCONFIGDIR", str(home / "matplotlib"))
            os.environ["XDG_CACHE_HOME"] = cache
            parts[name](args.work)


if __name__ == "__main__":
    main()
