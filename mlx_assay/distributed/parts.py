"""A folder that `split` wrote: one rank's part of it, or all its parts seen as the whole model."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from mlx_assay.checkpoint import Checkpoint, open_checkpoint
from mlx_assay.checkpoint.reader import CONFIG, INDEX
from mlx_assay.disk import user_path
from mlx_assay.distributed.ranks import Ranks
from mlx_assay.errors import InputError
from mlx_assay.models.parts.ranges import (
    PART_FILE,
    PART_FOLDERS,
    LayerRange,
    is_tied,
    layer_of,
    part_name,
    read_part_file,
)

MAX_PARTS = 256


def split_parts(folder: str | Path) -> list[Path]:
    """The parts that are in a folder, in order. A model's own folder and a Hub id have none."""
    path = user_path(folder)
    return (
        []
        if (path / CONFIG).exists()
        else sorted(part.parent for part in path.glob(f"{PART_FOLDERS}/{PART_FILE}"))
    )


def open_own(folder: str | Path, ranks: Ranks) -> Checkpoint:
    """This rank's part of a folder of parts, or else the whole folder or Hub repo."""
    if not (found := split_parts(folder)):
        return open_checkpoint(folder)
    if (count := found[0].name.rpartition("-")[2]) != str(ranks.size):
        raise InputError(
            f"The model in {folder} has {count} parts. Start {count} ranks with mlx.launch, not {ranks.size}."
        )
    if (own := found[0].with_name(part_name(ranks.rank + 1, ranks.size))) not in found:
        raise InputError(f"Rank {ranks.rank} needs {own}, which its machine lacks. Copy it there.")
    return open_checkpoint(own)


@contextmanager
def joined(parts: list[Path]) -> Iterator[Path]:
    """A temporary folder of links that opens as the whole model."""
    checkpoints = [open_checkpoint(part) for part in parts]
    first, last = checkpoints[0], checkpoints[-1]
    count = part_file.parts if (part_file := read_part_file(first)) else 0
    if [part.name for part in parts] != [part_name(number + 1, count) for number in range(count)]:
        raise InputError(
            f"{parts[0].parent} holds {len(parts)} parts, and the model has {count}. "
            "Put them all on this machine's disk, which under mlx.launch is the first host's."
        )
    tied = first.tensors.keys() & last.tensors.keys() if count > 1 else ()
    if any(other.config != first.config for other in checkpoints) or not all(
        np.array_equal(first.tensors[name].read(), last.tensors[name].read()) for name in tied
    ):
        raise InputError(
            f"The parts in {parts[0].parent} differ in {CONFIG} or in the embedding that they share. "
            "Split the model again."
        )
    with tempfile.TemporaryDirectory(prefix="mlx-assay-") as temporary:
        (whole := Path(temporary, parts[0].resolve().parent.name)).mkdir()
        for name in first.source.files.keys() - {INDEX, PART_FILE, *first.shard_of.values()}:
            (whole / name).parent.mkdir(exist_ok=True)
            (whole / name).symlink_to(first.source.path(name))
        weight_map: dict[str, str] = {}
        for number, checkpoint in enumerate(checkpoints, 1):
            links = {file: f"model-{number}-{Path(file).name}" for file in checkpoint.shard_of.values()}
            weight_map |= {name: links[file] for name, file in checkpoint.shard_of.items()}
            for file, link in links.items():
                (whole / link).symlink_to(checkpoint.source.path(file))
        (whole / INDEX).write_text(json.dumps({"weight_map": weight_map}))
        yield whole


def balanced_ranges(sizes: Mapping[str, int], depth: int, capacities: Sequence[float]) -> list[LayerRange]:
    """Cut the layers into one range for each capacity, minimizing the largest bytes / capacity."""
    if len(capacities) > depth:
        raise InputError(
            f"The model has {depth} layers, too few for {len(capacities)} parts. Use at most {depth}."
        )
    tied, layers = is_tied(sizes), [0] * depth
    for name, size in sizes.items():
        if (layer := layer_of(name)) is not None:
            layers[min(layer, depth - 1)] += size
        else:
            for end in {0, depth - 1}:
                layers[end] += size * LayerRange(range(end, end + 1), depth).holds(name, tied)
    ends = np.array([0, *accumulate(layers)], np.float64)
    # `held[start, stop]` is the bytes of those layers.
    held = np.where(np.tri(depth + 1, dtype=bool), np.inf, ends - ends[:, None])

    fullest = _first_row(depth)
    for capacity in capacities:
        fullest = np.maximum(fullest[:, None], held / capacity).min(0)
    # Of the cuts that are no fuller than that, take the most even.
    cost, starts = _first_row(depth), []
    for capacity in capacities:
        costs = cost[:, None] + np.where(held / capacity <= fullest[depth], held**2 / capacity, np.inf)
        cost = costs.min(0)
        starts.append(costs.argmin(0))
    cuts = [depth]
    for start_for_stop in reversed(starts):
        cuts.insert(0, int(start_for_stop[cuts[0]]))
    return [LayerRange(range(start, stop), depth) for start, stop in pairwise(cuts)]


def _first_row(depth: int) -> np.ndarray:
    """With no part yet, only a cut at layer 0 can be reached."""
    return np.array([0, *[np.inf] * depth])
