"""Carry out a Job."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from mlx_assay.checkpoint import LazyTensor
from mlx_assay.checkpoint.reader import CONFIG, INDEX
from mlx_assay.convert.companions import write_companions
from mlx_assay.convert.job import Job
from mlx_assay.convert.recipe_file import write_recipe
from mlx_assay.convert.record import Record, file_sha256, read_record, write_json
from mlx_assay.convert.shards import lay_out, shard_index
from mlx_assay.convert.staging import clear_leftovers, staged
from mlx_assay.convert.writer import write_shard
from mlx_assay.progress import notice, progress


def write_folder(job: Job, output: Path) -> Record:
    """Write the folder, unless this very job has written it already."""
    fingerprint = job.fingerprint()
    record = read_record(output)
    if record and record.fingerprint == fingerprint and record.matches(output):
        notice(f"{output} is up to date")
        clear_leftovers(output.resolve())
        return record

    source, shards = job.checkpoint.source, lay_out(job.plan)
    with staged(output, fingerprint) as stage:
        stage.require_space(
            sum(shard.nbytes for shard in shards) + sum(source.files[name] for name in job.plan.companions)
        )
        weights = _final_weights(job, stage.work)
        with progress(f"Writing {output}", job.plan.parameters) as advance:
            hashes = {
                shard.name: write_shard(
                    shard, weights, stage.folder / shard.name, stage.work / f"{shard.name}.journal", advance
                )
                for shard in shards
            }
        write_json(stage.folder / INDEX, shard_index(job.plan, shards))
        return finish_folder(job, stage.folder, hashes)


def finish_folder(job: Job, folder: Path, shard_hashes: dict[str, str]) -> Record:
    """Add all but the weights. The config comes last, so that no runtime opens an unfinished folder."""
    write_companions(job.checkpoint, job.plan, folder)
    write_json(folder / CONFIG, job.plan.config)
    small_files = (INDEX, CONFIG, *job.plan.companions)
    hashes = shard_hashes | {name: file_sha256(folder / name) for name in small_files}
    source = job.checkpoint.source
    write_recipe(folder, source.id, source.revision, job.options)
    record = Record(source.id, source.revision, asdict(job.options), job.fingerprint(), hashes)
    record.write(folder)
    return record


def _final_weights(job: Job, work: Path) -> Mapping[str, LazyTensor]:
    """The source's weights, with whatever a method other than rounding has made of them."""
    if job.options.method == "rtn":
        return job.weights
    from mlx_assay.convert.calibrated import calibrate

    return {**job.weights, **calibrate(job, work)}
