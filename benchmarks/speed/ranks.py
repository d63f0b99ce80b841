"""A model on several processes of this machine, against the same model on one. For Linux.

python -m benchmarks.speed.ranks WORK_FOLDER real    # SmolLM2-135M, and its text under mlx.launch
python -m benchmarks.speed.ranks WORK_FOLDER wide    # four random layers of Phi-3.5-mini's width
"""

import json
import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.speed.random_phi import save_random_phi
from mlx_assay.upstream.mlx_lm.startup import defer_mlx_lm_imports
from tests.distributed import ring

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = np.random.default_rng(0).integers(100, 30_000, (1, 32))
STEPS = 16
# Where Linux's `struct tcp_info` keeps the bytes that the peer has acknowledged.
_BYTES_ACKED = struct.Struct("=120xQ")


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def sent(links: tuple[int, ...]) -> int:
    total = 0
    for descriptor in links:
        with socket.socket(fileno=os.dup(descriptor)) as link:
            total += _BYTES_ACKED.unpack(link.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _BYTES_ACKED.size))[
                0
            ]
    return total


def one_rank(folder: str, parallel: str, logits_file: str) -> None:
    defer_mlx_lm_imports()
    import mlx.core as mx

    from mlx_assay.distributed.parts import open_own
    from mlx_assay.distributed.ranks import launched
    from mlx_assay.distributed.share import load_share, weight_bytes
    from mlx_assay.models.cpu_layers import tune_for_device

    with launched("benchmark") as ranks:
        before = resident()
        model = load_share(open_own(folder, ranks), ranks, parallel)
        figures = {
            "share": weight_bytes(model),
            "mlx": mx.get_active_memory(),
            "resident": resident() - before,
        }
        tune_for_device(model)
        cache = model.make_cache()
        logits = [model(mx.array(IDS), cache=cache)]
        mx.eval(logits)
        start, traffic = time.perf_counter(), sent(ranks.links)
        for _ in range(STEPS):
            logits.append(model(logits[-1][:, -1:].argmax(-1), cache=cache))
            mx.eval(logits)
        figures |= {
            "ms": (time.perf_counter() - start) / STEPS * 1e3,
            "sent": (sent(ranks.links) - traffic) / STEPS,
        }
        if ranks.leads:
            np.save(logits_file, mx.concatenate(logits, axis=1))
        print(json.dumps(figures))


def measure(folder: Path, count: int, parallel: str) -> tuple[np.ndarray, list[dict[str, float]]]:
    arguments = [
        "-m",
        "benchmarks.speed.ranks",
        "--rank",
        folder,
        parallel,
        logits := folder.with_name("logits.npy"),
    ]
    # Each rank stands for a machine with one core.
    one_thread = {"OPENBLAS_NUM_THREADS": "1"}
    if count == 1:
        outputs = [subprocess.check_output([sys.executable, *arguments], env=os.environ | one_thread)]
    else:
        ended = ring.run([arguments] * count, one_thread)
        assert not any(rank.status for rank in ended), ended
        outputs = [rank.stdout for rank in ended]
    return np.load(logits), list(map(json.loads, outputs))


def compare(folder: Path, ways: list[tuple[int, str]]) -> None:
    expected, [alone] = measure(folder, 1, "pipeline")
    print(f"{folder.name}: {alone['share'] / 1e6:.0f} MB, {alone['ms']:.0f} ms a token on one process")
    for count, parallel in ways:
        logits, ranks = measure(folder, count, parallel)
        memory = {kind: max(rank[kind] / rank["share"] for rank in ranks) for kind in ("mlx", "resident")}
        print(
            f"  {count} ranks, {parallel}: error {np.abs(logits - expected).max():.1e}, "
            f"same tokens {np.array_equal(logits.argmax(-1), expected.argmax(-1))}, "
            f"shares {[round(rank['share'] / 1e6) for rank in ranks]} MB, "
            f"MLX's memory {memory['mlx']:.3f} and resident {memory['resident']:.3f} of a share, "
            f"time {ranks[0]['ms'] / alone['ms']:.2f} of one's, "
            f"{max(rank['sent'] for rank in ranks) / 1e3:.0f} kB a token from the busiest",
            flush=True,
        )


def launched_text(folder: Path, count: int) -> str:
    launcher = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring", "--hosts", "127.0.0.1"]
    launcher += ["-n", count, "-p", ring.free_ports(1)[0], "--"]
    command = [sys.executable, *ring.COMMAND, "generate", folder, "--prompt", "Why is the sky blue?"]
    arguments = [*(launcher if count > 1 else []), *command, "--max-tokens", 24]
    return subprocess.check_output(list(map(str, arguments)), stdin=subprocess.DEVNULL, text=True)


def main() -> None:
    from mlx_assay.convert.api import convert
    from mlx_assay.convert.split import split

    work, is_real = Path(sys.argv[1]), sys.argv[2] == "real"
    source = REAL if is_real else save_random_phi(work / "phi3", "phi3", 4)
    # SmolLM2 has three key-value heads.
    tensor = [3] if is_real else [2, 4]
    for name, options in (("float", {}), ("4-bit", {"bits": 4})):
        folder = convert(source, work / f"{sys.argv[2]}-{name}", **options).folder
        compare(folder, [(2, "pipeline"), (4, "pipeline"), *((count, "tensor") for count in tensor)])
    if is_real:
        if not (parts := work / "real-parts").exists():
            split(folder, parts, parts=2)
        alone = launched_text(folder, 1)
        print(f"Two parts under mlx.launch write the same text: {launched_text(parts, 2) == alone}\n{alone}")


if __name__ == "__main__":
    one_rank(*sys.argv[2:]) if sys.argv[1] == "--rank" else main()
