"""A model ready to generate: a folder, a rank's share of one, or a source converted in memory."""

from dataclasses import dataclass
from typing import Any

import mlx.nn as nn

from mlx_assay.adapters.mlx_layout import apply_adapter
from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.tokenizer import load_tokenizer, stop_ids
from mlx_assay.convert.api import plan_job
from mlx_assay.convert.options import Options
from mlx_assay.convert.write.rows import converted_model
from mlx_assay.distributed.parts import open_own
from mlx_assay.distributed.ranks import Ranks
from mlx_assay.distributed.share import load_share
from mlx_assay.errors import InputError
from mlx_assay.models.cpu_layers import tune_for_device
from mlx_assay.models.family import Family
from mlx_assay.models.registry import family_for, refuse_other_task
from mlx_assay.transforms.basis import basis_of


@dataclass(frozen=True)
class LoadedModel:
    checkpoint: Checkpoint
    family: Family
    model: nn.Module
    tokenizer: Any
    stops: frozenset[int]
    ranks: Ranks


def load_for_generation(
    folder: str, options: Options, adapter: str | None, ranks: Ranks, parallel: str
) -> LoadedModel:
    if ranks.size > 1 and (adapter or options.width):
        raise InputError("Ranks run a finished folder. Convert first, with --adapter or --bits there.")
    checkpoint = open_own(folder, ranks)
    family = family_for(checkpoint.config)
    if family.task == "speech":
        raise InputError("Whisper takes speech, and no prompt. Give --audio FILE.")
    refuse_other_task(checkpoint, "writes no text")
    if family.runtime is None:
        raise InputError(f"A {checkpoint.config['model_type']} model writes no text. Give a language model.")
    tokenizer = load_tokenizer(checkpoint.folder(), trust_remote_code=options.trust_remote_code)
    if ranks.size > 1 or (checkpoint.is_mlx and not options.width):
        model = load_share(checkpoint, ranks, parallel=parallel)
    else:
        model = converted_model(plan_job(checkpoint.source, None, options))
    tune_for_device(model)
    if adapter:
        apply_adapter(model, adapter, basis_of(checkpoint.source))
    return LoadedModel(checkpoint, family, model, tokenizer, stop_ids(checkpoint, tokenizer), ranks)
