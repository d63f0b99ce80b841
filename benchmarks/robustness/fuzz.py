"""Convert checkpoints with mutated headers, indexes and configs. Each must convert or be refused, quickly."""

import argparse
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import mlx_assay  # noqa: F401  (before mlx.core, for the tuned BLAS)
from tests.inputs.mutations import converts, save_seeds

MEMORY_CAP = 2_000_000_000
MAX_SECONDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="A case's number is its seed.")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    outcomes: Counter[str] = Counter()
    slowest = 0.0
    with tempfile.TemporaryDirectory() as work:
        seeds = save_seeds(Path(work, "seeds"))
        for case in range(arguments.first, arguments.first + arguments.cases):
            seed, start = seeds[case % len(seeds)], time.perf_counter()
            try:
                outcome = (
                    "converted" if converts(seed, Path(work, "run/out"), random.Random(case)) else "refused"
                )
            except Exception as error:
                place = [
                    frame
                    for frame in traceback.extract_tb(error.__traceback__)
                    if "mlx_assay" in frame.filename
                ][-1]
                print(
                    f"{case} {seed.name}: {Path(place.filename).name}:{place.lineno} {error!r:.120}",
                    flush=True,
                )
                shutil.rmtree(Path(work, "run"), ignore_errors=True)
                outcome = "crashed"
            seconds = time.perf_counter() - start
            if seconds > MAX_SECONDS:
                print(f"{case} {seed.name}: {seconds:.0f} s", flush=True)
            slowest = max(slowest, seconds)
            outcomes[outcome] += 1
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{dict(outcomes)}; slowest {slowest:.2f} s; peak {peak / 1e6:.0f} MB")
    sys.exit(outcomes["crashed"] > 0 or slowest > MAX_SECONDS)


if __name__ == "__main__":
    main()
