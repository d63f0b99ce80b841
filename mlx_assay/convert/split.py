"""Cut a folder into parts, one for each machine of a pipeline."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlx_assay import __version__
from mlx_assay.checkpoint import Checkpoint, LazyTensor, open_checkpoint
from mlx_assay.checkpoint.reader import CONFIG, INDEX
from mlx_assay.checkpoint.text import json_sha256, read_json, write_json
from mlx_assay.convert.plan import Plan, PlannedTensor
from mlx_assay.convert.record import RECORD
from mlx_assay.convert.write.folder import write_companions
from mlx_assay.convert.write.shards import write_weight_files
from mlx_assay.convert.write.staging import Staging, staged
from mlx_assay.disk import user_path
from mlx_assay.distributed.parts import MAX_PARTS, balanced_ranges
from mlx_assay.distributed.ranks import checkpoint_facts
from mlx_assay.errors import InputError
from mlx_assay.models.assembly import folder_config, lazy_model
from mlx_assay.models.mapping import map_tensors
from mlx_assay.models.parts.ranges import PART_FILE, PartFile, depth_of, is_tied, part_name
from mlx_assay.models.registry import family_for, refuse_other_task
from mlx_assay.quantize.kv.setting import PROFILE
from mlx_assay.units import format_bytes, parse_size


@dataclass(frozen=True)
class SplitPart:
    folder: Path
    start: int
    stop: int
    """It holds layers `[start, stop)`."""
    bytes: int
    """Of its weights."""


def split(
    folder: str | Path, output: str | Path, *, parts: int | None = None, memory: Sequence[int | str] = ()
) -> list[SplitPart]:
    """Write one subfolder a part: of about equal bytes, or in proportion to each machine's `memory`."""
    capacities = _capacities(parts, memory)
    checkpoint = open_checkpoint(folder)
    refuse_other_task(checkpoint, "runs on one machine")
    if PART_FILE in checkpoint.source.files:
        raise InputError(f"{folder} is a part already. Split the whole model.")
    config = folder_config(checkpoint)
    depth = depth_of(config)
    # Assembling checks every tensor against the config, and reads none.
    lazy_model(checkpoint)
    family = family_for(config)
    weights = map_tensors(checkpoint.tensors, family.build(config))
    ranges = balanced_ranges({name: weight.nbytes for name, weight in weights.items()}, depth, capacities)
    tensors = [
        PlannedTensor(name, weight.shape, weight.dtype, weight.sources, family.role(name.rpartition(".")[0]))
        for name, weight in weights.items()
    ]
    companions, tied = tuple(checkpoint.companions), is_tied(weights)
    plans = [
        Plan(config, tuple(t for t in tensors if held.holds(t.name, tied)), companions) for held in ranges
    ]
    if memory:
        _check_fit(plans, capacities)

    output, facts, written = user_path(output), checkpoint_facts(checkpoint), []
    job = [__version__, checkpoint.fingerprint(), [held.layers.stop for held in ranges]]
    with staged(output, json_sha256(job)) as stage:
        small_files = sum(checkpoint.source.files[name] for name in companions)
        stage.require_space(sum(plan.nbytes + small_files for plan in plans))
        for number, (held, plan) in enumerate(zip(ranges, plans, strict=True), 1):
            name, start, stop = part_name(number, len(plans)), held.layers.start, held.layers.stop
            _write_part(checkpoint, plan, weights, Staging(stage.folder / name, stage.work / name))
            stored = PartFile(number, len(plans), start, stop, facts)
            write_json(stage.folder / name / PART_FILE, stored.as_json())
            written.append(SplitPart(output / name, start, stop, plan.nbytes))
    return written


def _capacities(parts: int | None, memory: Sequence[int | str]) -> list[int]:
    if parts is None and not memory:
        raise InputError("Say how to split: --parts 2, or each machine's memory, as in --memory 64GB,32GB.")
    count = len(memory) if parts is None else parts
    if not 1 <= count <= MAX_PARTS:
        raise InputError(f"A model cannot have {count} parts. Give from 1 to {MAX_PARTS}.")
    if len(memory) not in (0, 1, count):
        raise InputError(
            f"--memory has {len(memory)} sizes for {count} parts. Give one for each, or one for all."
        )
    sizes = [parse_size(size) for size in memory] or [1]
    return sizes * (count // len(sizes))


def _check_fit(plans: Sequence[Plan], capacities: Sequence[int]) -> None:
    for number, (plan, capacity) in enumerate(zip(plans, capacities, strict=True), 1):
        if plan.nbytes > capacity:
            raise InputError(
                f"At best, part {number} takes {format_bytes(plan.nbytes)}, and its machine has "
                f"{format_bytes(capacity)}. Add a machine, or convert the model with fewer bits."
            )


def _write_part(
    checkpoint: Checkpoint, plan: Plan, weights: Mapping[str, LazyTensor], stage: Staging
) -> None:
    stage.folder.mkdir(exist_ok=True)
    stage.work.mkdir(exist_ok=True)
    write_weight_files(plan, weights, stage, f"Writing {stage.folder.name}")
    # Packed tensors are copied as they are, so the plan's count of parameters would be one of words.
    write_json(
        stage.folder / INDEX, read_json(stage.folder / INDEX) | {"metadata": {"total_size": plan.nbytes}}
    )
    write_companions(checkpoint, plan, stage.folder)
    for name in checkpoint.source.files.keys() & {RECORD, PROFILE}:
        shutil.copyfile(checkpoint.source.path(name), stage.folder / name)
    write_json(stage.folder / CONFIG, plan.config)
