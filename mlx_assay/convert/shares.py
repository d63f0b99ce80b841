"""Order a Plan's rows by the source file that they come from, and deal them out to ranks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from mlx_assay.convert.encode import Piece, pieces
from mlx_assay.convert.plan import Plan, PlannedTensor
from mlx_assay.convert.writer import element_count
from mlx_assay.models.mapping import MappedTensor

Step = list[Piece]
"""Portions of tensors that are written before the next step's, in the Plan's order."""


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
    """About an equal number of weights, in whole source files unless there are fewer files than ranks."""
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
