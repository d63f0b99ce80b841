"""Run a benchmark, and put the table that it prints between its two marks in the docs.

python -m benchmarks.into_docs BENCHMARK [ITS ARGUMENTS...]
"""

import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    name, *arguments = sys.argv[1:]
    mark = f"<!-- benchmarks.{name} -->"
    [page] = [page for page in DOCS.glob("*.md") if mark in page.read_text(encoding="utf-8")]
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    table = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    before, _, after = page.read_text(encoding="utf-8").split(mark)
    page.write_text(f"{before}{mark}\n{table}\n\n{mark}{after}", encoding="utf-8")
    print(table)


if __name__ == "__main__":
    main()
