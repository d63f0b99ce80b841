"""A conversion that is planned and checked, and of which nothing is written yet."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import mlx.nn as nn

from mlx_assay import __version__
from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.source import Source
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

    def fingerprint(self) -> str:
        """Equal for two jobs only if they write the same bytes."""
        calibration = self.options.calibration and read_text(Path(self.options.calibration))
        options = asdict(self.options) | {"calibration": calibration, "max_size": self.options.max_bytes}
        facts = [__version__, self.checkpoint.fingerprint(), options, self.plan.config]
        return json_sha256(facts)

    def announce_notes(self) -> None:
        for note in self.plan.notes:
            notice(f"Note: {note}")


def plan_job(source: str | Path | Source, revision: str | None, options: Options) -> Job:
    """Plan from headers alone. Only a budget reads the weights, to measure them."""
    checkpoint, family, config, model, weights = map_checkpoint(
        float_source(source, revision, options), options
    )
    _require_trust(checkpoint, options)
    plan = make_plan(checkpoint, family, config, model, weights, options)
    job = Job(checkpoint, family, model, weights, options, plan)
    if not options.has_budget:
        return job
    from mlx_assay.convert.budget import fit_budget

    return replace(job, plan=with_quantization_config(fit_budget(job), model))


def _require_trust(checkpoint: Checkpoint, options: Options) -> None:
    """Said now, and not after the whole conversion, when the check would have to run that code."""
    model_type = checkpoint.config["model_type"]
    if options.trust_remote_code or checkpoint.is_mlx or "auto_map" not in checkpoint.config:
        return
    if model_type not in own_families() and not transformers_defaults(model_type):
        raise UntrustedCode(model_type)
