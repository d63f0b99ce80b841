"""Kill a conversion at random moments: the output is whole or absent, and a rerun gives the same bytes.

python -m benchmarks.robustness.kills SOURCE_FOLDER WORK_FOLDER
"""

import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from mlx_assay.convert.record import file_sha256

KILLS = 20


def hashes(folder: Path) -> dict[str, str]:
    return {file.name: file_sha256(file) for file in folder.iterdir()}


def main() -> None:
    source, work = sys.argv[1], Path(sys.argv[2])
    output = work / "killed"
    command = [
        sys.executable,
        "-m",
        "mlx_assay",
        "convert",
        source,
        "--bits=4",
        "--no-verify",
        f"--output={output}",
    ]
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    duration, expected = time.perf_counter() - start, hashes(output)
    chance, states = random.Random(0), Counter[str]()
    for _ in range(KILLS):
        shutil.rmtree(output)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            time.sleep(chance.uniform(0.2, 1) * duration)
            process.kill()
        assert not output.exists() or hashes(output) == expected
        states["whole" if output.exists() else "staged" if any(work.glob(".killed*")) else "not begun"] += 1
        subprocess.run(command, check=True, capture_output=True)
        assert hashes(output) == expected
        assert not any(work.glob(".killed*"))
    shutil.rmtree(output)
    print(f"{KILLS} kills left {dict(states)}; every rerun gave the same hashes")


if __name__ == "__main__":
    main()
