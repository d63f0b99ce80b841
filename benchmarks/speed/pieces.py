"""Conversion on two ranks, with a rank killed, and streamed from a stand-in Hub. For Linux with two cores.

python -m benchmarks.speed.pieces WORK_FOLDER
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from benchmarks.robustness.kills import hashes
from benchmarks.speed.random_phi import save_random_phi
from mlx_assay.checkpoint import open_checkpoint
from tests.distributed import ring
from tests.hub import Hub

LAYERS = 9


def on_core(core: int, source: Path | str, output: Path, *flags: str) -> list[str]:
    """Each rank stands for a machine with one core."""
    pinned = f"import os; os.sched_setaffinity(0, {{{core}}}); from mlx_assay.cli import main; main()"
    return ["-c", pinned, "convert", str(source), f"--output={output}", "--bits=4", "--no-verify", *flags]


def disk(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_blocks * 512
    return total


def shared(source: Path, output: Path) -> dict[str, str]:
    ranks = [on_core(core, source, output) for core in sorted(os.sched_getaffinity(0))[:2]]
    hashes(source)  # This brings it into the page cache.
    start = time.perf_counter()
    subprocess.run([sys.executable, *ranks[0]], check=True, capture_output=True)
    alone, expected = time.perf_counter() - start, hashes(output)
    shutil.rmtree(output)
    start = time.perf_counter()
    assert not any(rank.status for rank in ring.run(ranks))
    together = time.perf_counter() - start
    weights = sum(tensor.size for tensor in open_checkpoint(source).tensors.values())
    print(f"One rank: {weights / alone / 1e6:.0f} million weights a second, start included")
    print(f"Two ranks: {together / alone:.2f} of its time; same bytes {hashes(output) == expected}")

    shutil.rmtree(output)
    with ring.started(ranks) as (survivor, victim):
        while disk(output.parent) < weights * 0.2:  # About a third of the output.
            time.sleep(0.01)
        victim.kill()
        start = time.perf_counter()
        status = ring.ended(survivor).status
    print(f"After a kill, the other rank exited {status} in {time.perf_counter() - start:.1f} s")
    assert not output.exists()
    assert not any(rank.status for rank in ring.run(ranks))
    print(f"The rerun gave the same bytes: {hashes(output) == expected}")
    shutil.rmtree(output)
    return expected


def streamed(source: Path, output: Path, expected: dict[str, str]) -> None:
    shards = [file.stat().st_size for file in source.glob("*.safetensors")]
    with closing(Hub()) as hub:
        hub.serve("ada/phi", source)
        variables = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(output.with_name("home")),
            "HF_HUB_DISABLE_XET": "1",
        }
        variables |= {"HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1", "PATH": os.environ["PATH"]}
        arguments = [sys.executable, *on_core(min(os.sched_getaffinity(0)), "ada/phi", output, "--stream")]
        peak = 0
        with subprocess.Popen(arguments, env=variables, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak = max(peak, disk(output.parent))
                time.sleep(0.01)
    # The record and the recipe name the source.
    differing = {name for name, digest in hashes(output).items() if expected[name] != digest}
    print(
        f"Streaming {len(shards)} files, {sum(shards) / 1e6:.0f} MB: peak disk {peak / 1e6:.0f} MB, "
        f"the output and {(peak - disk(output)) / max(shards):.2f} files. "
        f"Only these differ: {sorted(differing)}"
    )


def main() -> None:
    work = Path(sys.argv[1])
    source, output = save_random_phi(work / f"phi3-{LAYERS}", "phi3", LAYERS), work / "pieces" / "out"
    streamed(source, output, shared(source, output))
    shutil.rmtree(output.parent)


if __name__ == "__main__":
    main()
