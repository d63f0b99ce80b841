"""From a checkpoint to the model that it describes, with every weight in place and still unread."""

from typing import NamedTuple

import mlx.nn as nn

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.convert.options import Options
from mlx_assay.errors import InputError
from mlx_assay.models.family import Family, family_for
from mlx_assay.models.mapping import MappedTensor, check_fit, map_tensors


class SourceModel(NamedTuple):
    checkpoint: Checkpoint
    family: Family
    config: Config
    model: nn.Module
    weights: dict[str, MappedTensor]


def open_weights(checkpoint: Checkpoint, options: Options) -> SourceModel:
    if checkpoint.config.get("quantization_config") or checkpoint.config.get("quantization"):
        raise InputError(f"{checkpoint.source.id} is quantized already. Convert the float model instead.")
    family = family_for(checkpoint.config)
    config = family.translate_config(checkpoint)
    try:
        model = family.build(config)
    except (TypeError, ValueError, KeyError, AttributeError, ArithmeticError) as error:
        raise InputError(f"config.json does not describe a {config['model_type']} model: {error}") from None
    weights = map_tensors(checkpoint.tensors, model)
    check_fit(weights, model)
    return SourceModel(checkpoint, family, config, model, weights)
