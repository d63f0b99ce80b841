"""Write runs of rows into a weight file: workers read, quantize and write while this thread hashes in order.

Each run has a journal of its hash so far. A rerun keeps the rows that still give those hashes, so nothing
has to reach the disk in any particular order, and any process can write any rows.
"""

import hashlib
import os
import struct
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from typing import BinaryIO, NamedTuple

import mlx.nn as nn
import numpy as np
from xxhash import xxh3_64

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.checkpoint.arrays import to_mlx
from mlx_assay.convert.job import Job
from mlx_assay.convert.plan import Shard
from mlx_assay.convert.write.encode import Piece, encode, pieces
from mlx_assay.convert.write.staging import Staging
from mlx_assay.disk import syncing
from mlx_assay.log import progress
from mlx_assay.macos import usable_cores
from mlx_assay.models.assembly import assemble

Rows = tuple[str, int, int]
"""A tensor's name, and rows `[start, stop)` of it."""

# More threads than this wait for the disk and the hash.
_MAX_THREADS = 16
_READ_BLOCK = 1 << 22
# The tensor's place in its file, its rows, and the run's sha256 up to there.
_JOURNAL_ENTRY = struct.Struct("<QQQ32s")


class Hashes(NamedTuple):
    files: dict[str, str]
    """The sha256 of each weight file, which is what the Hub knows a file by."""
    tensors: dict[str, str]
    """The XXH3-64 of each stored tensor, which is about ten times as quick."""


def thread_count() -> int:
    return min(usable_cores(), _MAX_THREADS)


def create_file(shard: Shard, stage: Staging) -> None:
    """The header and the full length, so that no two machines extend one file. Its data is kept."""
    path = stage.folder / shard.name
    path.touch()
    with path.open("r+b") as file:
        file.write(shard.header)
        file.truncate(shard.nbytes)


def write_run(
    shard: Shard,
    portions: Sequence[Piece],
    weights: Mapping[str, LazyTensor],
    stage: Staging,
    advance: Callable[[int], None],
) -> Hashes:
    """Write these portions in their places. The result holds only if they are all of the file's tensors."""
    tensors: dict[str, xxh3_64] = defaultdict(xxh3_64)
    places = {tensor.name: place for place, tensor in enumerate(shard.tensors)}
    digest = hashlib.sha256(shard.header)
    journal = stage.work / f"{shard.name}.{os.urandom(8).hex()}.journal"
    # In this order, a rank left over from another job fails on the journal before it touches the new file.
    with (
        (stage.folder / shard.name).open("r+b", buffering=0) as file,
        journal.open("xb", buffering=0) as log,
        syncing(file.fileno()) as wrote,
    ):
        # Scales and biases follow all of a tensor's codes in the file, so their hashing waits.
        waiting: list[list[np.ndarray]] = []
        for portion, piece, (first, *later) in _write_pieces(shard, portions, weights, file):
            wrote(first.size)
            digest.update(first.data)
            for stored, data in zip(piece.tensor.stored, (first, *later), strict=True):
                tensors[stored.name].update(data.data)
            waiting.append(later)
            advance(element_count(piece))
            if piece.stop == portion.stop:
                for part in zip(*waiting, strict=True):
                    for data in part:
                        digest.update(data)
                waiting.clear()
                place = places[portion.tensor.name]
                log.write(_JOURNAL_ENTRY.pack(place, portion.start, portion.stop, digest.digest()))
    return Hashes(
        {shard.name: digest.hexdigest()}, {name: tensors[name].hexdigest() for name in shard.offsets}
    )


def read_hashes(shard: Shard, stage: Staging) -> Hashes:
    """For a file that several runs wrote. One pass gives both kinds of hash."""
    tensors = {}
    with (stage.folder / shard.name).open("rb") as file:
        digest = hashlib.sha256(file.read(len(shard.header)))
        for stored in (stored for tensor in shard.tensors for stored in tensor.stored):
            own = xxh3_64()
            for position in range(0, stored.nbytes, _READ_BLOCK):
                data = file.read(min(_READ_BLOCK, stored.nbytes - position))
                digest.update(data)
                own.update(data)
            tensors[stored.name] = own.hexdigest()
    return Hashes({shard.name: digest.hexdigest()}, tensors)


def element_count(piece: Piece) -> int:
    start, stop = piece.scaled(piece.tensor.size)
    return stop - start


def _write_pieces(
    shard: Shard, portions: Iterable[Piece], weights: Mapping[str, LazyTensor], file: BinaryIO
) -> Iterator[tuple[Piece, Piece, list[np.ndarray]]]:
    """Write the pieces on worker threads, and yield `(portion, piece, stored bytes)` in order."""

    def write(portion: Piece, piece: Piece) -> tuple[Piece, Piece, list[np.ndarray]]:
        parts = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in encode(piece, weights)]
        for data, stored in zip(parts, piece.tensor.stored, strict=True):
            start, stop = piece.scaled(stored.nbytes)
            if data.size != stop - start:
                raise ValueError(f"{stored.name} does not have its planned size")
            _write_at(file, data.data, shard.offsets[stored.name] + start)
        return portion, piece, parts

    threads = thread_count()
    # Executor.map would queue every piece at once, and so hold whatever the hashing has not caught up with.
    running: deque[Future[tuple[Piece, Piece, list[np.ndarray]]]] = deque()
    pool = _pool(os.getpid(), threads)
    try:
        for portion in portions:
            for tensor, start, stop in pieces(portion.tensor):
                piece = Piece(tensor, max(start, portion.start), min(stop, portion.stop))
                if piece.start < piece.stop:
                    running.append(pool.submit(write, portion, piece))
                if len(running) > 2 * threads:
                    yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        wait(running)


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """One for each process, forks included: MLX never frees the stream of a thread that has used it."""
    return ThreadPoolExecutor(threads)


def _write_at(file: BinaryIO, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(file.fileno(), data, offset)
        data, offset = data[written:], offset + written


def intact_rows(shard: Shard, stage: Staging) -> list[Rows]:
    """The rows that earlier runs wrote into a file, and that still match their journals' hashes."""
    with (stage.folder / shard.name).open("rb") as file:
        return [
            rows
            for journal in stage.work.glob(f"{shard.name}.*.journal")
            for rows in _intact_start(shard, file, journal.read_bytes())
        ]


def _intact_start(shard: Shard, file: BinaryIO, journal: bytes) -> Iterator[Rows]:
    digest = hashlib.sha256(shard.header)
    whole_entries = journal[: len(journal) - len(journal) % _JOURNAL_ENTRY.size]
    for place, first, last, recorded in _JOURNAL_ENTRY.iter_unpack(whole_entries):
        if place >= len(shard.tensors):
            return
        tensor = shard.tensors[place]
        for stored in tensor.stored:
            start, stop = (
                min(end, stored.nbytes) for end in Piece(tensor, first, last).scaled(stored.nbytes)
            )
            file.seek(shard.offsets[stored.name] + start)
            for position in range(start, stop, _READ_BLOCK):
                digest.update(file.read(min(_READ_BLOCK, stop - position)))
        if digest.digest() != recorded:
            return
        yield tensor.name, first, last


def converted_model(job: Job) -> nn.Module:
    """The model that the job's folder would load as."""
    job.checkpoint.download()
    weights = {}
    with ThreadPoolExecutor(thread_count()) as pool, progress("Converting", job.plan.parameters) as advance:
        for tensor in job.plan.tensors:
            encoded = list(pool.map(partial(encode, weights=job.weights), pieces(tensor)))
            for stored, parts in zip(tensor.stored, zip(*encoded, strict=True), strict=True):
                weights[stored.name] = to_mlx(np.concatenate(parts, axis=None).reshape(stored.shape))
            advance(tensor.size)
    return assemble(job.plan.config, weights, sanitize=False)
