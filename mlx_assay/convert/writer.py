"""Write one weight file: workers read, quantize and write pieces while this thread hashes them in order."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.convert.encode import Piece, encode, pieces
from mlx_assay.convert.plan import PlannedTensor
from mlx_assay.convert.shards import Shard

# More threads than this wait for the disk and the hash.
_MAX_THREADS = 16
_READ_BLOCK = 1 << 22


def write_shard(
    shard: Shard, weights: Mapping[str, LazyTensor], path: Path, journal: Path, advance: Callable[[int], None]
) -> str:
    """Write the file, or finish it, and return its sha256.

    The journal holds the file's hash so far after each tensor. A rerun keeps the tensors that still give
    those hashes, so nothing has to reach the disk in any particular order.
    """
    path.touch()
    journal.touch()
    with path.open("r+b", buffering=0) as file, journal.open("r+b", buffering=0) as log:
        _write_at(file, memoryview(shard.header), 0)
        kept, digest = _intact_start(shard, file, log)
        advance(sum(tensor.size for tensor in shard.tensors[:kept]))
        # Scales and biases follow all of a tensor's codes in the file, so their hashing waits.
        waiting: list[list[np.ndarray]] = []
        for piece, (first, *later) in write_pieces(shard, shard.tensors[kept:], weights, file):
            digest.update(first.data)
            waiting.append(later)
            start, stop = piece.scaled(piece.tensor.size)
            advance(stop - start)
            if piece.is_last:
                for part in zip(*waiting, strict=True):
                    for data in part:
                        digest.update(data)
                waiting.clear()
                log.write(digest.digest())
        file.truncate(shard.nbytes)
    return digest.hexdigest()


def write_pieces(
    shard: Shard, tensors: Iterable[PlannedTensor], weights: Mapping[str, LazyTensor], file: BinaryIO
) -> Iterator[tuple[Piece, list[np.ndarray]]]:
    """Write these tensors in their places, and yield each piece's bytes in order."""

    def write(piece: Piece) -> tuple[Piece, list[np.ndarray]]:
        parts = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in encode(piece, weights)]
        for data, stored in zip(parts, piece.tensor.stored, strict=True):
            start, stop = piece.scaled(stored.nbytes)
            if data.size != stop - start:
                raise ValueError(f"{stored.name} does not have its planned size")
            _write_at(file, data.data, shard.offsets[stored.name] + start)
        return piece, parts

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, _MAX_THREADS)
    # Executor.map would queue every piece at once, and so hold whatever the hashing has not caught up with.
    running: deque[Future[tuple[Piece, list[np.ndarray]]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for tensor in tensors:
            for piece in pieces(tensor):
                running.append(pool.submit(write, piece))
                if len(running) > 2 * threads:
                    yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _write_at(file: BinaryIO, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(file.fileno(), data, offset)
        data, offset = data[written:], offset + written


def _intact_start(shard: Shard, file: BinaryIO, log: BinaryIO) -> tuple[int, "hashlib._Hash"]:
    """How many tensors an earlier run finished, and the hash up to there. The journal is cut to match."""
    kept, digest = 0, hashlib.sha256(shard.header)
    file.seek(len(shard.header))
    for tensor in shard.tensors:
        if not (recorded := log.read(digest.digest_size)):
            break
        extended = digest.copy()
        for start in range(0, tensor.nbytes, _READ_BLOCK):
            extended.update(file.read(min(_READ_BLOCK, tensor.nbytes - start)))
        if extended.digest() != recorded:
            break
        kept, digest = kept + 1, extended
    log.truncate(log.seek(kept * digest.digest_size))
    return kept, digest
