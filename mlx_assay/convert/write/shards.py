"""Write a Plan's weight files: order its rows by source file, share them among ranks, and resume."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.checkpoint.reader import INDEX
from mlx_assay.checkpoint.text import write_json
from mlx_assay.convert.plan import Plan, PlannedTensor, Shard, lay_out, shard_index
from mlx_assay.convert.write.encode import Piece, pieces
from mlx_assay.convert.write.rows import (
    Hashes,
    Rows,
    create_file,
    element_count,
    intact_rows,
    read_hashes,
    thread_count,
    write_run,
)
from mlx_assay.convert.write.staging import Staging
from mlx_assay.disk import sync
from mlx_assay.distributed.ranks import ALONE, Ranks
from mlx_assay.log import notice, progress
from mlx_assay.models.mapping import MappedTensor

Step = list[Piece]
"""Row ranges of tensors, in the Plan's order. One step is finished before the next starts."""


def whole(tensor: PlannedTensor) -> Piece:
    return Piece(tensor, 0, max(piece.stop for piece in pieces(tensor)))


def steps_by_source_file(
    plan: Plan, weights: Mapping[str, MappedTensor], shard_of: Mapping[str, str]
) -> list[Step]:
    """One step for each source file. Stacked experts are cut where they pass from one file to another."""
    steps: dict[str, Step] = defaultdict(list)
    first = min(shard_of.values())
    for tensor in plan.tensors:
        for file, portion in _portions(tensor, weights[tensor.name], shard_of):
            # A tensor that no file holds, such as a bias of zeros, goes with the first.
            steps[file or first].append(portion)
    return [steps[file] for file in sorted(steps)]


def _portions(
    tensor: PlannedTensor, weight: MappedTensor, shard_of: Mapping[str, str]
) -> Iterator[tuple[str, Piece]]:
    row = tensor.shape[-1] if tensor.shape else 1
    if not tensor.size or not weight.spans or any((span.stop - span.start) % row for span in weight.spans):
        yield max((shard_of.get(source, "") for source in tensor.sources), default=""), whole(tensor)
        return
    files = [shard_of.get(span.source, "") for span in weight.spans]
    stops = accumulate((span.stop - span.start) // row for span in weight.spans)
    start = 0
    for file, following, stop in zip(files, [*files[1:], None], stops, strict=True):
        if file != following:
            yield file, Piece(tensor, start, stop)
            start = stop


def share_of(steps: Sequence[Step], rank: int, ranks: int) -> list[Step]:
    """One rank's share of the weights. Source files stay whole unless there are fewer files than ranks."""
    total = sum(element_count(portion) for step in steps for portion in step)
    dealt = 0

    def takes(portions: Step) -> bool:
        """A rank takes what has its middle within that rank's share of the total."""
        nonlocal dealt
        size = sum(map(element_count, portions))
        middle, dealt = dealt + size // 2, dealt + size
        return min(middle * ranks // total, ranks - 1) == rank

    if len(steps) >= ranks:
        return [step for step in steps if takes(step)]
    return [[portion for portion in step if takes([portion])] for step in steps]


def write_weight_files(
    plan: Plan,
    weights: Mapping[str, LazyTensor],
    stage: Staging,
    description: str,
    steps: Sequence[Step] | None = None,
    ranks: Ranks = ALONE,
) -> Hashes:
    """Write what the files lack, and the index. Rank 0 gets the hashes, and the others nothing.

    Without `steps` the tensors are written in the files' order, which gives the hashes with no second pass.
    """
    shards = lay_out(plan)
    steps = steps or [[whole(tensor) for tensor in plan.tensors]]
    if ranks.leads:
        for shard in shards:
            create_file(shard, stage)
    done = ranks.from_leader(_intact(shards, stage) if ranks.leads else None)
    share = share_of(steps, ranks.rank, ranks.size)
    hashes = _write(shards, _missing(share, done), weights, stage, description)
    # Rank 0 cannot force what is still in another machine's memory to the disk.
    for shard in () if ranks.leads else shards:
        sync(stage.folder / shard.name)
    ranks.wait()
    if not ranks.leads:
        return Hashes({}, {})
    # A network disk can lose what one machine wrote beside another's bytes.
    if ranks.size > 1 and (lost := _missing(steps, _intact(shards, stage))):
        notice("Some of what the ranks wrote did not reach this disk intact")
        _write(shards, lost, weights, stage, description)
    write_json(stage.folder / INDEX, shard_index(plan, shards))
    with ThreadPoolExecutor(thread_count()) as pool:
        total = Hashes({}, {})
        for each in pool.map(lambda shard: hashes.get(shard.name) or read_hashes(shard, stage), shards):
            total.files.update(each.files)
            total.tensors.update(each.tensors)
    return total


def _intact(shards: Sequence[Shard], stage: Staging) -> list[Rows]:
    with ThreadPoolExecutor(thread_count()) as pool:
        return [rows for held in pool.map(lambda shard: intact_rows(shard, stage), shards) for rows in held]


def _missing(steps: Sequence[Step], done: Sequence[Rows]) -> list[Step]:
    """The steps without the rows in `done`. The run that wrote those may have had other steps."""
    written: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for name, start, stop in sorted(done):
        written[name].append((start, stop))

    def gaps(portion: Piece) -> Iterator[Piece]:
        position = portion.start
        for start, stop in [*written[portion.tensor.name], (portion.stop, portion.stop)]:
            if position < (end := min(start, portion.stop)):
                yield Piece(portion.tensor, position, end)
            position = max(position, stop)

    return [left for step in steps if (left := [gap for portion in step for gap in gaps(portion)])]


def _write(
    shards: Sequence[Shard],
    steps: Sequence[Step],
    weights: Mapping[str, LazyTensor],
    stage: Staging,
    description: str,
) -> dict[str, Hashes]:
    """The hashes of each file that a single run wrote from start to end."""
    hashes = {}
    file_of = {tensor.name: shard.name for shard in shards for tensor in shard.tensors}
    with progress(description, sum(element_count(portion) for step in steps for portion in step)) as advance:
        for step in steps:
            for shard in shards:
                if run := [portion for portion in step if file_of[portion.tensor.name] == shard.name]:
                    digest = write_run(shard, run, weights, stage, advance)
                    if run == [whole(tensor) for tensor in shard.tensors]:
                        hashes[shard.name] = digest
    return hashes
