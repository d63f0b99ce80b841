"""Open an MLX folder, whichever tool wrote it."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Checkpoint, Config, open_checkpoint
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.text import read_json
from mlx_assay.checkpoint.tied import TIE, has_head
from mlx_assay.errors import InputError
from mlx_assay.models.chat_template import adopt_processor_template
from mlx_assay.models.family import family_for, own_families
from mlx_assay.models.mapping import check_fit
from mlx_assay.models.part_file import PART_FILE

# Only affine scales are floats. The other modes each allow one (bits, group size).
_MODES_WITH_BYTE_SCALES = {(4, 32): "mxfp4", (8, 32): "mxfp8", (4, 16): "nvfp4"}


def load_model(folder: str | Path, *, layers: range | None = None) -> nn.Module:
    """The model in a folder or a Hub repo, called as `model(ids, cache=None) -> logits`.

    Vision models also take `pixel_values` and, for Phi-3-Vision, `image_sizes`. A folder that `split` wrote,
    or `layers` of any folder, gives a part: ids or hidden states in, and hidden states or logits out.
    """
    checkpoint = open_checkpoint(folder)
    if layers is None and PART_FILE not in checkpoint.source.files:
        model = lazy_model(checkpoint)
    else:
        from mlx_assay.models.part import lazy_part

        model = lazy_part(checkpoint, layers)
    mx.eval(model.parameters())
    return model


def lazy_model(checkpoint: Checkpoint) -> nn.Module:
    """The model with no weight read yet. A weight stays in memory from its first use."""
    if PART_FILE in checkpoint.source.files:
        raise InputError(
            f"{checkpoint.source.id} is one part of a split model. Give the whole model's folder."
        )
    return assemble(folder_config(checkpoint), lazy_weights(checkpoint))


def folder_config(checkpoint: Checkpoint) -> Config:
    """An MLX folder's config is taken as written, so that a fault in it shows here as it does elsewhere."""
    if checkpoint.is_mlx:
        return checkpoint.config
    if checkpoint.decoded_from:
        raise InputError(f"{checkpoint.source.id} is not quantized in MLX's format. Convert it first.")
    return family_for(checkpoint.config).translate_config(checkpoint)


def lazy_weights(checkpoint: Checkpoint) -> dict[str, mx.array]:
    """A folder's tensors under their stored names. Each call gives new arrays, all unread."""
    weights: dict[str, mx.array] = {}
    for shard in sorted(set(checkpoint.shard_of.values())):
        if not shard.endswith(".safetensors"):
            raise InputError(f"{checkpoint.source.id} is not an MLX folder. Convert it first.")
        weights |= mx.load(str(checkpoint.source.path(shard)), format="safetensors")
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
        raise InputError(
            f"config.json does not describe this {config['model_type']} model: {error}"
        ) from None
    check_fit(weights, model)
    model.load_weights(list(weights.items()))
    model.eval()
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


def load_tokenizer(folder: str | Path, *, trust_remote_code: bool = False) -> Any:
    """The transformers tokenizer of a local folder."""
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    # transformers would check an unknown family's config as a bare one, which LongRoPE's keys break.
    config = read_json(Path(folder, CONFIG))
    known = config.get("model_type") in CONFIG_MAPPING
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=None if known else PreTrainedConfig(), trust_remote_code=trust_remote_code
        )
    # The tokenizers library raises plain Exception for a damaged file.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the tokenizer in {folder}: {cause} Copy in the source's files."
        ) from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{folder} has no tokenizer. Copy in the source's tokenizer files.")
    if {"vision_config", "img_processor"} & config.keys():
        adopt_processor_template(tokenizer, Path(folder))
    return tokenizer


def stop_ids(checkpoint: Checkpoint, tokenizer: Any) -> frozenset[int]:
    """Every id that ends a reply. The config, the generation config and the tokenizer each name some."""
    config = checkpoint.config
    sections = [config, config.get("text_config") or {}, checkpoint.json("generation_config.json")]
    named = [tokenizer.eos_token_id, *(section.get("eos_token_id") for section in sections)]
    ids = {token for entry in named for token in (entry if isinstance(entry, list) else [entry])}
    # Phi's templates close a turn with <|end|>, which its vision checkpoints list nowhere.
    if str(config.get("model_type")).startswith("phi"):
        ids.add(tokenizer.get_added_vocab().get("<|end|>"))
    return frozenset(token for token in ids if isinstance(token, int))
