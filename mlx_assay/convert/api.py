"""Plan a conversion, and carry it out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.locate import open_source, streamed_source
from mlx_assay.checkpoint.lora.merge import AdaptedSource
from mlx_assay.checkpoint.source import Source
from mlx_assay.convert.fit import sized_to_fit
from mlx_assay.convert.intake.tasks import refuse_unrunnable
from mlx_assay.convert.job import Job
from mlx_assay.convert.options import Options
from mlx_assay.convert.plan import lay_out
from mlx_assay.convert.planner import make_plan, with_quantization_config
from mlx_assay.convert.record import Record
from mlx_assay.convert.sources import float_source, map_checkpoint
from mlx_assay.convert.write.folder import write_folder
from mlx_assay.devices.mlx_checks import tensor_checks
from mlx_assay.devices.mlx_gpu import choose_device
from mlx_assay.disk import user_path
from mlx_assay.distributed.ranks import Ranks, launched
from mlx_assay.errors import InputError, UntrustedCode
from mlx_assay.macos import awake
from mlx_assay.models.registry import own_families
from mlx_assay.upstream.source_text import transformers_defaults


@dataclass(frozen=True)
class Conversion:
    folder: Path
    bytes: int
    """The size of the weight files."""
    bits_per_weight: float
    files: dict[str, str]
    """The sha256 of each file, by name."""
    notes: tuple[str, ...]

    @classmethod
    def of(cls, job: Job, folder: Path, record: Record) -> "Conversion":
        size = sum((folder / shard.name).stat().st_size for shard in lay_out(job.plan))
        return cls(folder, size, job.plan.bits_per_weight, record.files, job.plan.notes)


@awake()
def convert(
    source: str | Path,
    output: str | Path,
    *,
    revision: str | None = None,
    stream: bool = False,
    **options: Any,
) -> Conversion:
    """Write the MLX folder `output` from a Hub id or a folder. `mlx_assay.verify.verify` checks it.

    The options are the command's flags: `bits=4`, `group_size=32`, `rules=["*down_proj=6"]` and so on.
    """
    folder, settings = user_path(output), Options(**options)
    with prepared(source, revision, settings, stream=stream) as (files, ranks):
        job = plan_job(files, None, settings)
        if ranks.leads:
            job.announce_notes()
        record = write_folder(job, folder, ranks, streamed=stream)
    return Conversion.of(job, folder, record)


@contextmanager
def prepared(
    source: str | Path, revision: str | None, options: Options, *, stream: bool
) -> Iterator[tuple[Source, Ranks]]:
    """Yield the opened source, and the ranks that share the work."""
    with launched("convert") as ranks:
        if ranks.size > 1 and (options.method != "rtn" or options.has_budget):
            raise InputError(
                "Calibration and budgets take the layers in order, so ranks cannot share them. "
                "Run this on one machine, with --stream if the source does not fit its disk."
            )
        if stream:
            with streamed_source(source, revision) as files:
                yield files, ranks
        else:
            yield open_source(source, revision), ranks


def plan_job(source: str | Path | Source, revision: str | None, options: Options) -> Job:
    """Plan a conversion from the headers. Weights are read only to measure a budget or an adapter."""
    files = open_source(source, revision) if isinstance(source, str | Path) else source
    choose_device(tensor_checks)
    mapped = map_checkpoint(float_source(files, None, options), options)
    checkpoint, family, config, model, weights, transforms = mapped
    _require_trust(checkpoint, options)
    plan = make_plan(checkpoint, family, config, model, weights, options, transforms)
    refuse_unrunnable(plan.config)
    job = Job(checkpoint, family, model, weights, options, plan)
    if options.fit is not None:
        floats = make_plan(checkpoint, family, config, model, weights, options.unquantized(), transforms)
        options = sized_to_fit(job, floats)
        job = replace(job, options=options, plan=job.plan if options.has_budget else floats)
    if options.has_budget:
        from mlx_assay.convert.budget import fit_budget

        job = replace(job, plan=with_quantization_config(fit_budget(job), model))
    if isinstance(checkpoint.source, AdaptedSource):
        from mlx_assay.convert.merging import keeping_update

        job = keeping_update(job, files, config, checkpoint.source.changed)
    return job


def _require_trust(checkpoint: Checkpoint, options: Options) -> None:
    """Verifying would need the checkpoint's own code, so refuse before the conversion starts."""
    model_type = checkpoint.config["model_type"]
    if options.trust_remote_code or checkpoint.is_mlx or "auto_map" not in checkpoint.config:
        return
    if model_type not in own_families() and not transformers_defaults(model_type):
        raise UntrustedCode(model_type)
