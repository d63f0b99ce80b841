"""A conversion that is planned and checked, and of which nothing is written yet."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import mlx.nn as nn

from mlx_assay import __version__
from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.lora.merge import AdaptedSource
from mlx_assay.checkpoint.source import Source, open_source
from mlx_assay.checkpoint.text import json_sha256, read_text
from mlx_assay.convert.options import Options
from mlx_assay.convert.plan import Plan
from mlx_assay.convert.planner import make_plan, with_quantization_config
from mlx_assay.convert.sources import float_source, map_checkpoint
from mlx_assay.errors import UntrustedCode
from mlx_assay.models.family import Family, own_families
from mlx_assay.models.literals import transformers_defaults
from mlx_assay.models.mapping import MappedTensor
from mlx_assay.progress import notice


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint
    family: Family
    model: nn.Module
    """The MLX model's structure. Its weights are never evaluated."""
    weights: dict[str, MappedTensor]
    options: Options
    plan: Plan
    update_kept: float | None = None
    """The share of a merged adapter's update that the plan keeps."""

    def fingerprint(self) -> str:
        """Equal for two jobs only if they write the same bytes."""
        calibration = self.options.calibration and read_text(Path(self.options.calibration))
        options = asdict(self.options) | {"calibration": calibration, "max_size": self.options.max_bytes}
        facts = [__version__, self.checkpoint.fingerprint(), options, self.plan.config]
        if self.update_kept is not None:
            facts.append([tensor.dtype.name for tensor in self.plan.tensors])
        return json_sha256(facts)

    def announce_notes(self) -> None:
        for note in self.plan.notes:
            notice(f"Note: {note}")


def plan_job(source: str | Path | Source, revision: str | None, options: Options) -> Job:
    """Plan from headers alone. Only a budget and an adapter read weights, to measure them."""
    files = open_source(source, revision) if isinstance(source, str | Path) else source
    checkpoint, family, config, model, weights = map_checkpoint(float_source(files, None, options), options)
    _require_trust(checkpoint, options)
    plan = make_plan(checkpoint, family, config, model, weights, options)
    job = Job(checkpoint, family, model, weights, options, plan)
    if options.has_budget:
        from mlx_assay.convert.budget import fit_budget

        job = replace(job, plan=with_quantization_config(fit_budget(job), model))
    if isinstance(checkpoint.source, AdaptedSource):
        job = _keeping_update(job, files, config, checkpoint.source.changed)
    return job


def _keeping_update(job: Job, files: Source, config: Config, changed: frozenset[str]) -> Job:
    """Widen what would lose an adapter's update. Fails if the options forbid that."""
    from mlx_assay.convert.adapter_kept import SampledUpdate, cost_note

    exact = replace(job.options, dtype="float32")
    before, after = (
        map_checkpoint(float_source(files, None, exact, merges=merges), exact).weights
        for merges in (False, True)
    )
    wanted = {name: weight for name, weight in after.items() if not changed.isdisjoint(weight.sources)}
    plan = job.plan
    if not (update := SampledUpdate(plan, before, wanted)):
        return job
    if widened := update.widened(plan, job.options):
        plan = make_plan(job.checkpoint, job.family, config, job.model, job.weights, job.options, widened)
        plan = replace(plan, notes=(*plan.notes, cost_note(job.plan, plan)))
    # The checkpoint's own tensors are rounded to its dtype already.
    return replace(job, weights=job.weights | wanted, plan=plan, update_kept=update.checked_share(plan))


def _require_trust(checkpoint: Checkpoint, options: Options) -> None:
    """Said now, and not after the whole conversion, when the check would have to run that code."""
    model_type = checkpoint.config["model_type"]
    if options.trust_remote_code or checkpoint.is_mlx or "auto_map" not in checkpoint.config:
        return
    if model_type not in own_families() and not transformers_defaults(model_type):
        raise UntrustedCode(model_type)
