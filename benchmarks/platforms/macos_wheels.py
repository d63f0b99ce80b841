"""Resolve the dependencies for macOS 14 on arm64, with each Python, and see whether any would be compiled.

python -m benchmarks.platforms.macos_wheels

It needs uv and the package index, and installs nothing. Run it after a change of dependencies or of
constraints.txt: it records the pins that have wheels, and a test holds constraints.txt to that record.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
RECORD = ROOT / "tests" / "install" / "macos-14-wheels.txt"
# The Makefile takes these. An installation with no pins may take a later one.
PINNED_PYTHONS = ("3.11", "3.12", "3.13", "3.14")
PYTHONS = (*PINNED_PYTHONS, "3.15")
PINNED = "--all-extras --constraints constraints.txt"
CHOICES = {"Plain": "", "With `vision`": "--extra vision", "Pinned, with every extra": PINNED}


def resolve(python: str, options: str) -> set[str]:
    """The pins, or nothing if there is no solution."""
    command = "uv pip compile pyproject.toml --quiet --no-header --no-annotate"
    command += f" --python-platform aarch64-apple-darwin --python-version {python} {options}"
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0", "UV_PYTHON": sys.executable}
    result = subprocess.run(command.split(), cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    return set(result.stdout.split())


def main() -> None:
    print("| Python |", " | ".join(CHOICES), "|\n|---|" + "---|" * len(CHOICES))
    pinned, sound = set(), True
    for python in PYTHONS:
        cells = []
        for options in CHOICES.values():
            if options == PINNED and python not in PINNED_PYTHONS:
                cells.append("not supported")
                continue
            wheels = resolve(python, f"{options} --only-binary :all:")
            # An installer takes the newest release even if it has to compile it, so both must agree.
            compiled = resolve(python, options) - wheels if wheels else {"no solution"}
            cells.append(f"FAILS: {', '.join(sorted(compiled))}" if compiled else f"{len(wheels)} wheels")
            sound &= not compiled
            pinned |= wheels if options == PINNED else set()
        print(f"| {python} |", " | ".join(cells), "|", flush=True)
    if not sound:
        sys.exit(1)
    heading = f"# Written by benchmarks.platforms.macos_wheels, for Python {' '.join(PINNED_PYTHONS)}"
    RECORD.write_text("\n".join([heading, *sorted(pinned), ""]))


if __name__ == "__main__":
    main()
