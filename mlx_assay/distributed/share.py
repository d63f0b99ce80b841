"""Load this rank's share of a model, once the ranks agree on what they run."""

from itertools import pairwise

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.distributed import tensor
from mlx_assay.distributed.parts import balanced_ranges
from mlx_assay.distributed.pipeline import Pipeline
from mlx_assay.distributed.ranks import Ranks, checkpoint_facts, config_hash
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.models.assembly import lazy_model
from mlx_assay.models.parts.model import lazy_part
from mlx_assay.models.parts.ranges import PartFile, depth_of, read_part_file
from mlx_assay.units import format_bytes

PARALLEL = ("pipeline", "tensor")


def require_shareable(checkpoint: Checkpoint, ranks: Ranks, parallel: str) -> None:
    """Raise on every rank unless the ranks' folders or parts make up one model that they can share."""
    if parallel not in PARALLEL:
        raise InputError(f"--parallel cannot be {parallel}. Choose {' or '.join(PARALLEL)}.")
    part = read_part_file(checkpoint)
    if ranks.size > 1:
        facts = part.model if part else checkpoint_facts(checkpoint)
        ranks.agree({"--parallel": parallel, "the parts": part.parts if part else "no parts", **facts})
    if part:
        _check_parts(checkpoint, part, ranks, parallel)
    elif ranks.size > 1 and parallel == "tensor":
        tensor.check_divides(checkpoint, ranks.size)
    elif ranks.size > 1:
        _own_layers(checkpoint, ranks)


def load_share(checkpoint: Checkpoint, ranks: Ranks, parallel: str = "pipeline") -> nn.Module:
    """This rank's share, as a model. Every rank must call it with the same ids, and all get the logits."""
    require_shareable(checkpoint, ranks, parallel)
    part = read_part_file(checkpoint)
    if ranks.size == 1:
        model = lazy_part(checkpoint) if part else lazy_model(checkpoint)
    elif parallel == "tensor":
        model = tensor.shard(lazy_model(checkpoint), ranks)
    else:
        model = Pipeline(lazy_part(checkpoint, None if part else _own_layers(checkpoint, ranks)), ranks)
    mx.eval(model.parameters())
    if ranks.size > 1:
        # The whole tensors that were cut down would otherwise stay in MLX's cache of buffers.
        mx.clear_cache()
        held = model.part.held if parallel == "pipeline" else f"1/{ranks.size} of every layer"
        notice(f"Rank {ranks.rank} holds {held}: {format_bytes(weight_bytes(model))}")
        ranks.wait()
    return model


def weight_bytes(model: nn.Module) -> int:
    return sum(array.nbytes for _, array in tree_flatten(model.parameters()))


def _own_layers(checkpoint: Checkpoint, ranks: Ranks) -> range:
    sizes = {name: weight.nbytes for name, weight in checkpoint.tensors.items()}
    return balanced_ranges(sizes, depth_of(checkpoint.config), [1] * ranks.size)[ranks.rank].layers


def _check_parts(checkpoint: Checkpoint, part: PartFile, ranks: Ranks, parallel: str) -> None:
    if parallel == "tensor":
        raise InputError(
            "Parts run as a pipeline. For --parallel tensor, give every machine the whole folder."
        )
    if part.parts != ranks.size:
        raise InputError(
            f"{checkpoint.source.id} is one of {part.parts} parts. "
            f"Start {part.parts} ranks with mlx.launch, not {ranks.size}."
        )
    # A part's config can be edited after the split.
    ranks.agree({"config.json": config_hash(checkpoint.config)})
    spans = ranks.gather([part.start, part.stop])
    if (
        spans[0][0]
        or spans[-1][1] != depth_of(checkpoint.config)
        or any(a[1] != b[0] for a, b in pairwise(spans))
    ):
        held = ", ".join(f"{start} to {stop - 1}" for start, stop in spans)
        raise InputError(
            f"The ranks hold layers {held}, which do not follow on. "
            "Give them the parts of one split, in the order of the hosts."
        )
