"""Install the last commit outside the checkout, by each route, and run the main job with each installation.

python -m benchmarks.platforms.install SOURCE [--reuse-dependencies] [--route ROUTE]...

The job is convert, verify, generate and `publish --dry-run`. It needs git, uv and pipx. The exit status is 1
if a step fails, if the routes write different weights, or if the kernels are not there when they should be.
"""

import argparse
import hashlib
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
ROUTES = ("uv-wheel", "uv-git", "pipx-wheel", "pipx-git", "uv-git-no-compiler")
NOTICE = "without its C kernels"


def run(*command: object, folder: Path, **variables: object) -> str:
    """Return stderr. A failure ends the benchmark."""
    words = [str(word) for word in command]
    environment = os.environ | {"PYTHONPATH": ""} | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(words)} ended with {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stderr


def link_to_dependencies(folder: Path) -> Path:
    """A wheel that adds this Python's packages, but not their .pth files, which lead to the checkout."""
    path = folder / "reused-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("reused.pth", sysconfig.get_path("purelib"))
        wheel.writestr("reused-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: reused\nVersion: 1\n")
        wheel.writestr("reused-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("reused-1.dist-info/RECORD", "reused.pth,,\n")
    return path


def install(route: str, clone: Path, folder: Path, reuse: bool) -> Path:
    """Return the installed command."""
    package = next(clone.glob("dist/*.whl")) if "wheel" in route else f"git+{clone.as_uri()}"
    homes, commands = folder / "venvs", folder / "bin"
    places = {
        "UV_TOOL_DIR": homes,
        "UV_TOOL_BIN_DIR": commands,
        "PIPX_HOME": folder,
        "PIPX_BIN_DIR": commands,
    }
    if route.startswith("uv"):
        # A wheel that another route built must not come out of the cache.
        command = ["uv", "tool", "install", "--reinstall-package", "mlx-assay"]
        if reuse:
            needs = tomllib.loads((clone / "pyproject.toml").read_text())["project"]["dependencies"]
            (folder / "reused.txt").write_text("\n".join(re.match(r"[\w.-]+", need)[0] for need in needs))
            command += ["--excludes", "reused.txt", "--with", link_to_dependencies(folder)]
        if "no-compiler" in route:
            places |= {"CC": folder / "no-such-compiler", "UV_CACHE_DIR": folder / "cache"}
    else:
        command = ["pipx", "install", "--backend", "pip"]
        if reuse:
            command += [
                "--pip-args=--no-deps --ignore-installed",
                "--preinstall",
                link_to_dependencies(folder),
            ]
    run(*command, "--python", sys.executable, package, folder=folder, **places)
    return commands / "mlx-assay"


def main_job(command: Path, source: str, folder: Path) -> tuple[list[float], list[int]]:
    """Each step's seconds, and how often it told of missing kernels."""
    seconds, notices = [], []
    for step in (
        ["convert", source, "--bits", "4", "-o", "out", "--no-verify"],
        ["verify", "out"],
        ["generate", "out", "--prompt", "Why is the sky blue?", "--max-tokens", "20"],
        ["publish", "out", "someone/model", "--dry-run"],
    ):
        start = time.perf_counter()
        notices.append(run(command, *step, folder=folder).count(NOTICE))
        seconds.append(time.perf_counter() - start)
    return seconds, notices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", help="a folder or a Hub name")
    parser.add_argument("--reuse-dependencies", action="store_true", help="take them from this Python")
    parser.add_argument("--route", action="append", choices=ROUTES, help="all of them by default")
    arguments = parser.parse_args()
    source = str(Path(arguments.source).resolve()) if Path(arguments.source).exists() else arguments.source
    print("| Route | Convert | Verify | Generate | Publish | Kernels | Weights' SHA-256 |")
    print("|---|--:|--:|--:|--:|---|---|")
    digests, sound = set(), True
    with tempfile.TemporaryDirectory() as scratch:
        clone = Path(scratch).resolve() / "clone"
        run("git", "clone", ROOT, clone, folder=clone.parent)
        # This builds the sdist, and the wheel from the sdist.
        run("uv", "build", "--python", sys.executable, folder=clone)
        for route in arguments.route or ROUTES:
            folder = clone.with_name(route)
            folder.mkdir()
            command = install(route, clone, folder, arguments.reuse_dependencies)
            seconds, notices = main_job(command, source, folder)
            weights = b"".join(path.read_bytes() for path in sorted(folder.glob("out/*.safetensors")))
            digests.add(digest := hashlib.sha256(weights).hexdigest()[:12])
            sound &= max(notices) == ("no-compiler" in route)
            cells = [route, *(f"{step:.1f} s" for step in seconds), "no" if any(notices) else "yes", digest]
            print("|", " | ".join(cells), "|", flush=True)
    sys.exit(not sound or len(digests) != 1)


if __name__ == "__main__":
    main()
