"""The C kernels, built for arm64 and run under qemu, against the installed x86-64 ones.

python -m benchmarks.platforms.arm64

It runs on x86-64 Linux with AVX2, and needs Debian's qemu-user, gcc-aarch64-linux-gnu and clang.
If PyPI's ziglang is on PATH, its newer clang is tried too. An emulator's time means nothing, so speed is
given as the instructions that were run for each weight. The exit status is 1 if any bit differs.
"""

import itertools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from mlx_assay.models import _packed
from mlx_assay.quantize import _affine

HERE = Path(__file__).parent
PACKAGE = HERE.parents[1] / "mlx_assay"
SOURCES = {"rounding": PACKAGE / "quantize" / "_affine.c", "packed": PACKAGE / "models" / "_packed.c"}
# In the order of the enum in _affine.c.
DTYPES = [np.dtype(ml_dtypes.bfloat16), np.dtype("float16"), np.dtype("float32")]
WIDTHS = list(itertools.product((2, 3, 4, 5, 6, 8), (32, 64, 128)))
INPUTS = 512

COMPILERS = {
    "clang, M1": "clang --target=aarch64-linux-gnu -mcpu=apple-m1 -static",
    "zig's clang, M1": "python-zig cc -target aarch64-linux-musl -mcpu=apple_m1 -fno-sanitize=all",
    "gcc": "aarch64-linux-gnu-gcc -static",
}
# Python adds -fwrapv to the flags in setup.py. The other set lets the compiler fuse wherever it can.
FLAGS = {"ours": "-O3 -fwrapv -fno-math-errno -fno-trapping-math", "others": "-O2 -ffp-contract=fast"}


@dataclass(frozen=True)
class Case:
    kernel: str
    arguments: tuple[int, ...]
    arrays: bytes
    expected: bytes


def weights_of_every_kind(dtype: np.dtype) -> np.ndarray:
    """`[rows, INPUTS]`: noise and constants at every size, ties between two codes, and random bits."""
    rng, limits = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    sizes = np.geomspace(float(limits.smallest_subnormal), float(limits.max) * 0.999, 60)[:, None]
    noise, steps = rng.uniform(-1, 1, (len(sizes), INPUTS)), np.arange(INPUTS)
    ties = [steps % (2 * top + 1) / 2 * sign for top in (3, 7, 15, 31, 63, 255) for sign in (1, -1)]
    shapes = [noise, abs(noise), np.sign(noise), noise * 0, noise**0, -(noise**0), 0.99 + noise / 100]
    patterns = rng.integers(0, 256, (101, INPUTS * dtype.itemsize), np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        patterns[~np.isfinite(patterns)] = 0
    return np.concatenate([np.concatenate([ties, *(shapes * sizes)]).astype(dtype), patterns])


def rounding(weights: np.ndarray, bits: int, group_size: int) -> Case:
    """Weights that are not all finite give nothing."""
    codes = np.empty(weights.size // 8 * bits, np.uint8)
    groups = np.empty((2, weights.size // group_size), np.float32)
    dtype = DTYPES.index(weights.dtype)
    finite = _affine.quantize(weights.view(np.uint8), dtype, group_size, bits, codes, *groups)
    expected = codes.tobytes() + groups.tobytes() if finite else b""
    return Case("rounding", (bits, group_size, *weights.shape, dtype), weights.tobytes(), expected)


def product(rows: int, tokens: int, bits: int, group_size: int) -> Case:
    """With no tokens, the weights are expanded."""
    rng = np.random.default_rng(1)
    codes = rng.integers(0, 256, rows * INPUTS // 8 * bits, np.uint8)
    groups = rng.standard_normal((2, rows * INPUTS // group_size), np.float32)
    x = [rng.standard_normal((tokens, INPUTS), np.float32)] if tokens else []
    out = np.empty((rows, tokens or INPUTS), np.float32)
    _packed.apply(codes, *groups, group_size, bits, INPUTS, out, *x)
    arrays = b"".join(array.tobytes() for array in (codes, groups, *x))
    return Case("packed", (bits, group_size, rows, INPUTS, tokens), arrays, out.tobytes())


def cases() -> Iterator[Case]:
    for dtype in DTYPES:
        weights = weights_of_every_kind(dtype)
        yield from (rounding(weights, *width) for width in WIDTHS)
        for bad in (np.nan, -np.nan, np.inf, -np.inf):
            spoilt = weights[:9].copy()
            spoilt[7, 70] = bad
            yield rounding(spoilt, 4, 64)
    yield from (product(37, tokens, *width) for width in WIDTHS for tokens in (0, 3))


def build(command: str, folder: Path) -> None:
    for kernel, source in SOURCES.items():
        options = [f'-DKERNEL="{source}"', f"-D{kernel.upper()}", "-o", folder / kernel, "-lm"]
        subprocess.run([*command.split(), HERE / "arm64_driver.c", *options], check=True)


def run(case: Case, folder: Path, *options: str) -> subprocess.CompletedProcess[bytes]:
    command = ["qemu-aarch64", "-cpu", "max", *options, folder / case.kernel, *map(str, case.arguments)]
    return subprocess.run(command, input=case.arrays, capture_output=True, check=True)


def instructions_a_weight(folder: Path) -> list[float]:
    """At 4 bits in groups of 64. The difference between two sizes leaves out the start of the process."""
    usage = subprocess.run(["qemu-aarch64", "-h"], capture_output=True, text=True).stdout
    one_by_one = "-one-insn-per-tb" if "-one-insn-per-tb" in usage else "-singlestep"
    noise, counts = np.random.default_rng(2).standard_normal((12, INPUTS)), []
    for rows in (4, 12):
        jobs = [rounding(noise[:rows].astype(dtype), 4, 64) for dtype in DTYPES]
        jobs += [product(rows, tokens, 4, 64) for tokens in (0, 1)]
        counts.append(
            [run(job, folder, one_by_one, "-d", "exec,nochain").stderr.count(b"\n") for job in jobs]
        )
    return [(more - fewer) / (8 * INPUTS) for fewer, more in zip(*counts, strict=True)]


def main() -> None:
    every_case, differs = list(cases()), False
    print("| Compiler | Flags | Rounding | Products | bfloat16 | float16 | float32 | Expand | Multiply |")
    print("|---|---|" + "--:|" * 7)
    for (name, compiler), (label, flags) in itertools.product(COMPILERS.items(), FLAGS.items()):
        if "zig" in name and not shutil.which("python-zig"):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            folder, cells = Path(scratch), [name, label]
            build(f"{compiler} {flags}", folder)
            for kernel in SOURCES:
                same = [
                    run(case, folder).stdout == case.expected for case in every_case if case.kernel == kernel
                ]
                cells.append(f"{sum(same)} of {len(same)} equal")
                differs |= not all(same)
            cells += [f"{count:.2f}" for count in instructions_a_weight(folder)]
        print("|", " | ".join(cells), "|", flush=True)
    sys.exit(differs)


if __name__ == "__main__":
    main()
