"""Build the model that a folder's config describes, and give it the folder's weights unread."""

from collections.abc import Collection, Mapping
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.formats.sentence import is_dense_file, with_task
from mlx_assay.checkpoint.tied import TIE, has_head
from mlx_assay.errors import InputError
from mlx_assay.macos import allow_open_files
from mlx_assay.models.family import is_own_fault
from mlx_assay.models.layouts import lenient_sanitize
from mlx_assay.models.mapping import check_fit
from mlx_assay.models.parts.ranges import PART_FILE
from mlx_assay.models.registry import family_for, own_families
from mlx_assay.models.repairs import RIGHT_CONTEXT, repaired
from mlx_assay.transforms.basis import BASIS, basis_of
from mlx_assay.transforms.transform import moved

# Only affine scales are floats. The other modes each allow one (bits, group size).
_MODES_WITH_BYTE_SCALES = {(4, 32): "mxfp4", (8, 32): "mxfp8", (4, 16): "nvfp4"}


def lazy_model(checkpoint: Checkpoint) -> nn.Module:
    """The model with no weight read yet. A weight stays in memory from its first use."""
    if PART_FILE in checkpoint.source.files:
        raise InputError(
            f"{checkpoint.source.id} is one part of a split model. Give the whole model's folder."
        )
    checkpoint = with_task(checkpoint)
    config, weights = folder_config(checkpoint), lazy_weights(checkpoint)
    if checkpoint.is_mlx:
        model = assemble(config, weights)
        if BASIS in checkpoint.source.files:
            vars(model)["read_basis"] = partial(basis_of, checkpoint.source)
        return model
    # A source runs on the definition that its folder would, over its whole context.
    mended = repaired(config, weights, takes=lambda transform: transform.id != RIGHT_CONTEXT)
    weights = moved(weights, mended.moves)
    if mended.moves:
        weights = lenient_sanitize(family_for(mended.config).build(mended.config), checkpoint.config)(weights)
    return assemble(mended.config, weights)


def folder_config(checkpoint: Checkpoint) -> Config:
    """An MLX folder's config is taken as written, so that a fault in it shows here as it does elsewhere."""
    if checkpoint.is_mlx:
        return checkpoint.config
    if checkpoint.decoded_from:
        raise InputError(f"{checkpoint.source.id} is not quantized in MLX's format. Convert it first.")
    return family_for(checkpoint.config).translate_config(checkpoint)


def lazy_weights(checkpoint: Checkpoint) -> dict[str, mx.array]:
    """A folder's tensors under their stored names. Each call gives new arrays, all unread."""
    # MLX keeps each file open until the last of its arrays is read.
    allow_open_files()
    weights: dict[str, mx.array] = {}
    for shard in sorted(set(checkpoint.shard_of.values())):
        if not shard.endswith(".safetensors"):
            raise InputError(f"{checkpoint.source.id} is not an MLX folder. Convert it first.")
        prefix = f"{shard.partition('/')[0]}." if is_dense_file(shard) else ""
        held = mx.load(str(checkpoint.source.path(shard)), format="safetensors")
        weights |= {prefix + name: weight for name, weight in held.items()}
    return weights


def assemble(config: Config, weights: Mapping[str, mx.array], *, sanitize: bool = True) -> nn.Module:
    """The model for a folder's config, holding these weights. Nothing is evaluated.

    Without `sanitize`, the weights must have the model's own names and layout.
    """
    family = family_for(config)
    try:
        model = family.build(with_head_settled(config, weights))
        if sanitize and hasattr(model, "sanitize"):
            weights = model.sanitize(dict(weights))
        _quantize_as_stored(model, config.get("quantization") or {}, weights)
    except (TypeError, ValueError, KeyError, AttributeError, ArithmeticError) as error:
        if is_own_fault(error):
            raise
        raise InputError(
            f"config.json does not describe this {config['model_type']} model: {error}"
        ) from error
    check_fit(weights, model)
    model.load_weights(list(weights.items()))
    model.eval()
    # An adapter is put on a model, with no folder at hand.
    vars(model)["folder_config"] = config
    return model


def with_head_settled(config: Config, tensors: Collection[str]) -> Config:
    """Where the config of one of our own families is silent, a folder with no head has a tied one."""
    if config.get("model_type") not in own_families():
        return config
    return {TIE: not has_head(tensors)} | config


def _quantize_as_stored(model: nn.Module, quantization: Config, weights: Mapping[str, mx.array]) -> None:
    """Take a module's width from the config if it is listed there, and otherwise from its tensors."""

    def width(path: str, module: nn.Module) -> Config | bool:
        scales = weights.get(f"{path}.scales")
        if scales is None or not hasattr(module, "to_quantized"):
            return False
        if isinstance(listed := quantization.get(path), dict):
            return listed
        inputs = module.weight.shape[-1]
        bits, group_size = weights[f"{path}.weight"].shape[-1] * 32 // inputs, inputs // scales.shape[-1]
        mode = _MODES_WITH_BYTE_SCALES[bits, group_size] if scales.dtype == mx.uint8 else "affine"
        scaled = {"global_scale": True} if f"{path}.global_scale" in weights else {}
        return {"bits": bits, "group_size": group_size, "mode": mode, **scaled}

    nn.quantize(model, class_predicate=width)
