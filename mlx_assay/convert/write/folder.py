"""Write a Job's folder: the weights, the companion files, the config and the record."""

import codecs
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlx_assay.checkpoint import Checkpoint, LazyTensor
from mlx_assay.checkpoint.companions import check_companion, has_harmful_bom
from mlx_assay.checkpoint.reader import CONFIG, INDEX
from mlx_assay.checkpoint.source import DRAFT_FOLDER
from mlx_assay.checkpoint.text import write_json
from mlx_assay.checkpoint.tokenizer import EOS_KEY, GENERATION_CONFIG, eos_ids, hidden_stop_ids
from mlx_assay.convert.draft import source_head
from mlx_assay.convert.job import Job
from mlx_assay.convert.plan import Plan, lay_out
from mlx_assay.convert.record import (
    SENSITIVITY,
    Record,
    file_sha256,
    read_record,
    rounding_device,
    write_recipe,
)
from mlx_assay.convert.write.rows import Hashes
from mlx_assay.convert.write.shards import steps_by_source_file, write_weight_files
from mlx_assay.convert.write.staging import Staging, clear_leftovers, joined_stage, staged
from mlx_assay.convert.write.tokenizer import add_tokenizer_json
from mlx_assay.distributed.ranks import ALONE, Ranks, checkpoint_facts, short_hash
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.transforms.basis import BASIS, CHANGED_BASIS, Basis, basis_of, encode_basis
from mlx_assay.transforms.tokenizer import TOKENIZER_CONFIG, kept_tokenizer_class
from mlx_assay.units import format_bytes


def write_folder(job: Job, output: Path, ranks: Ranks = ALONE, *, streamed: bool = False) -> Record:
    """Write the folder, unless this very job has written it already. Every rank writes its share."""
    if ranks.size > 1:
        ranks.agree(_facts(job))
    fingerprint = ranks.from_leader(job.fingerprint())

    def write_weights(stage: Staging) -> tuple[Hashes, Basis]:
        by_source_file = streamed or ranks.size > 1
        steps = (
            steps_by_source_file(job.plan, job.weights, job.checkpoint.shard_of) if by_source_file else None
        )
        weights, basis = _final_weights(job, stage.work)
        return write_weight_files(job.plan, weights, stage, f"Writing {output}", steps, ranks), basis

    if not ranks.leads:
        if ranks.from_leader(None):
            write_weights(joined_stage(output, fingerprint))
        return Record(**ranks.from_leader(None))

    record = read_record(output)
    if record and record.fingerprint == fingerprint and record.matches(output):
        notice(f"{output} is up to date")
        clear_leftovers(output.resolve())
        ranks.from_leader(False)
    else:
        with staged(output, fingerprint) as stage:
            sizes = job.checkpoint.source.files
            needed = stage.require_space(
                sum(shard.nbytes for plan in (job.plan, job.plan.draft) if plan for shard in lay_out(plan))
                + sum(sizes[name] for name in job.plan.companions)
            )
            if ranks.size == 1 and not streamed:
                _require_space_for_source(job.checkpoint, stage, needed)
            ranks.from_leader(True)
            hashes, basis = write_weights(stage)
            hashes.files.update(_write_draft(job, stage))
            record = finish_folder(job, stage.folder, hashes, basis)
    ranks.from_leader(asdict(record))
    return record


def _write_draft(job: Job, stage: Staging) -> dict[str, str]:
    """The sha256 of each file of the draft head, if the model has one. Rank 0 writes all of it."""
    if not (plan := job.plan.draft):
        return {}
    own = Staging(stage.folder / DRAFT_FOLDER, stage.work / DRAFT_FOLDER)
    for folder in (own.folder, own.work):
        folder.mkdir(exist_ok=True)
    weights = source_head(job.checkpoint, job.plan.config).weights
    hashes = write_weight_files(plan, weights, own, "Writing the draft head").files
    write_json(own.folder / CONFIG, plan.config)
    hashes |= {name: file_sha256(own.folder / name) for name in (INDEX, CONFIG)}
    return {f"{DRAFT_FOLDER}/{name}": digest for name, digest in hashes.items()}


def _require_space_for_source(checkpoint: Checkpoint, stage: Staging, for_output: int) -> None:
    source = checkpoint.source
    absent = [name for name in set(checkpoint.shard_of.values()) if not source.is_local(name)]
    if not absent:
        return
    cache, needed = source.path(CONFIG).parent, sum(source.files[name] for name in absent)
    shares_disk = cache.stat().st_dev == stage.folder.stat().st_dev
    if needed > (free := shutil.disk_usage(cache).free - shares_disk * for_output):
        raise InputError(
            f"The download needs {format_bytes(needed)}, and there is room for {format_bytes(free)}. "
            "Add --stream, which keeps only two of the source's files on disk."
        )


def _facts(job: Job) -> dict[str, Any]:
    """What all ranks must agree on. The fingerprint holds paths and file times, which differ by machine."""
    options = {f"the option {name}": value for name, value in asdict(job.options).items()}
    return options | checkpoint_facts(job.checkpoint) | {"the plan": short_hash(repr(job.plan).encode())}


def finish_folder(job: Job, folder: Path, weights: Hashes, basis: Basis = ()) -> Record:
    """Add all but the weights. The config comes last, so that no runtime opens an unfinished folder."""
    write_companions(job.checkpoint, job.plan, folder)
    small_files = [INDEX, CONFIG, *job.plan.companions, *add_tokenizer_json(job.checkpoint, job.plan, folder)]
    if job.plan.sensitivity:
        write_json(folder / SENSITIVITY, job.plan.sensitivity)
        small_files.append(SENSITIVITY)
    # A source that is in another basis than its original passes that on, for the original's adapters.
    if changes := [*basis_of(job.checkpoint.source), *basis]:
        (folder / BASIS).write_bytes(encode_basis(changes))
        small_files.append(BASIS)
    for name, values in reversed(job.family.json_files(job.checkpoint, job.plan.config).items()):
        (folder / name).parent.mkdir(exist_ok=True)
        write_json(folder / name, values)
        small_files.append(name)
    hashes = weights.files | {name: file_sha256(folder / name) for name in small_files}
    source = job.checkpoint.source
    write_recipe(folder, source.id, source.revision, job.options)
    record = Record(
        source.id,
        source.revision,
        asdict(job.options),
        job.fingerprint(),
        hashes,
        job.options.method,
        [transform.as_json() for transform in (*job.plan.transforms, *([CHANGED_BASIS] if basis else []))],
        weights.tensors,
        rounding_device(),
    )
    record.write(folder)
    return record


def _final_weights(job: Job, work: Path) -> tuple[Mapping[str, LazyTensor], Basis]:
    """The source's weights, with whatever a method other than rounding has made of them, and their basis."""
    if job.options.method == "rtn":
        return job.weights, ()
    from mlx_assay.convert.calibrated import calibrate

    return calibrate(job, work)


def write_companions(checkpoint: Checkpoint, plan: Plan, folder: Path) -> None:
    """Copy the tokenizer and other small files. Only a harmful BOM, stop ids and a class may change."""
    for name in plan.companions:
        source, target = checkpoint.source.path(name), folder / name
        check_companion(checkpoint.source, name)
        target.parent.mkdir(exist_ok=True)
        if name == GENERATION_CONFIG and (hidden := hidden_stop_ids(checkpoint)):
            settings = checkpoint.json(name)
            write_json(target, settings | {EOS_KEY: eos_ids(settings) + hidden})
        elif name == TOKENIZER_CONFIG and (changed := kept_tokenizer_class(checkpoint, plan.config)):
            write_json(target, checkpoint.json(name) | changed)
        elif has_harmful_bom(checkpoint.source, name):
            target.write_bytes(source.read_bytes().removeprefix(codecs.BOM_UTF8))
        else:
            shutil.copyfile(source, target)
