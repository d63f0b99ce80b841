"""A conversion that is planned and checked, and of which nothing is written yet."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import mlx.nn as nn

from mlx_assay import __version__
from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.text import read_text
from mlx_assay.convert.options import Options
from mlx_assay.convert.plan import Plan
from mlx_assay.convert.planner import make_plan, with_quantization_config
from mlx_assay.convert.sources import float_source, map_checkpoint
from mlx_assay.models.family import Family
from mlx_assay.models.mapping import MappedTensor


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
        return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def plan_job(source: str | Path | Source, revision: str | None, options: Options) -> Job:
    """Plan from headers alone. Only a budget reads the weights, to measure them."""
    checkpoint, family, config, model, weights = map_checkpoint(
        float_source(source, revision, options), options
    )
    plan = make_plan(checkpoint, family, config, model, weights, options)
    job = Job(checkpoint, family, model, weights, options, plan)
    if not options.has_budget:
        return job
    from mlx_assay.convert.budget import fit_budget

    return replace(job, plan=with_quantization_config(fit_budget(job), model))
