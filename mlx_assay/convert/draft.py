"""Find a source's multi-token prediction head, as the draft model that mlx-vlm and Swift load.

Such a head predicts the token after next (Gloeckle et al., 2024, arXiv:2404.19737; DeepSeek-V3,
arXiv:2412.19437). It shares the model's embedding and output head, and so holds neither.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config, open_checkpoint
from mlx_assay.checkpoint.config import text_section, with_setting
from mlx_assay.checkpoint.formats.safetensors import read_header
from mlx_assay.checkpoint.locate import Subfolder
from mlx_assay.checkpoint.quantized import without_quantization
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.source import DRAFT_FOLDER, DRAFT_WEIGHTS
from mlx_assay.checkpoint.text import read_json
from mlx_assay.convert.sources import dequantized, describing
from mlx_assay.errors import InputError
from mlx_assay.models.layouts import is_draft, is_shared_with_draft, stacked_experts
from mlx_assay.models.mapping import MappedTensor, check_fit, map_tensors
from mlx_assay.upstream.mlx_vlm.definitions import drafted_types, is_installed

_MISTRAL_SETTINGS = "params.json"


class DraftHead(NamedTuple):
    checkpoint: Checkpoint
    """Holds the tensors that `weights` are made from."""
    config: Config
    model: nn.Module
    weights: dict[str, MappedTensor]


def has_draft_folder(checkpoint: Checkpoint) -> bool:
    return f"{DRAFT_FOLDER}/{CONFIG}" in checkpoint.source.files


def has_draft_head(checkpoint: Checkpoint) -> bool:
    holds_one = any(is_draft(name, checkpoint.config) for name in checkpoint.tensors)
    return holds_one or has_draft_folder(checkpoint) or DRAFT_WEIGHTS in checkpoint.source.files


def with_head_file(checkpoint: Checkpoint) -> Checkpoint:
    """With the tensors of a head that has a file of its own. Names that do not say so gain `mtp.`."""
    if DRAFT_WEIGHTS not in checkpoint.source.files or DRAFT_WEIGHTS in checkpoint.shard_of.values():
        return checkpoint
    held = read_header(checkpoint.source, DRAFT_WEIGHTS)[0]
    head = {name if is_draft(name, checkpoint.config) else f"mtp.{name}": each for name, each in held.items()}
    return replace(checkpoint, tensors=head | checkpoint.tensors)


def _with_head_settings(config: Config, checkpoint: Checkpoint) -> Config:
    """Mistral describes its head only in the file that its own runtime reads."""
    if _MISTRAL_SETTINGS not in checkpoint.source.files or text_section(config).get("mtp_config"):
        return config
    settings = read_json(checkpoint.source.path(_MISTRAL_SETTINGS)).get("mtp")
    return with_setting(config, "mtp_config", settings) if settings else config


def source_head(checkpoint: Checkpoint, config: Config, dtype: np.dtype | None = None) -> DraftHead:
    """`config` is the folder's. With `dtype`, the tensors are cast to it before any arithmetic.

    An InputError says why no stock runtime can have this head.
    """
    if not is_installed():
        raise InputError("Its layout is mlx-vlm's. Run `pip install '.[vision]'` in mlx-assay's folder.")
    if has_draft_folder(checkpoint):
        return folder_head(checkpoint, dtype)
    if drafted_types().isdisjoint(str(part["model_type"]) for part in (config, text_section(config))):
        raise InputError(f"No stock runtime drafts with the head of a {config['model_type']} model.")
    from mlx_assay.upstream.mlx_vlm.drafts import HeadSplitter, build_drafter

    checkpoint = with_head_file(checkpoint)
    with describing(checkpoint):
        splitter = HeadSplitter(_with_head_settings(without_quantization(config), checkpoint))
        tensors = {
            name: tensor.cast(dtype) if dtype and tensor.is_float else tensor
            for name, tensor in checkpoint.tensors.items()
            if splitter.takes(name) and not is_shared_with_draft(name)
        }
        own = splitter.config({name: each.shape for name, each in tensors.items()}, is_mlx=checkpoint.is_mlx)
        model = build_drafter(own)
    sanitize = partial(splitter.sanitize, is_mlx=checkpoint.is_mlx)
    weights = map_tensors(tensors, model, checkpoint.packed, lambda w: stacked_experts(sanitize(w), model))
    check_fit(weights, model)
    return DraftHead(checkpoint, own, model, weights)


def folder_head(folder: Checkpoint, dtype: np.dtype | None = None) -> DraftHead:
    """The head that a converted folder holds, as floats."""
    from mlx_assay.upstream.mlx_vlm.drafts import build_drafter

    stored = dequantized(replace(open_checkpoint(Subfolder(folder.source, DRAFT_FOLDER)), is_mlx=True), dtype)
    config = without_quantization(stored.config)
    if not str(config.get("model_type")).endswith(("_mtp", "_dspark")):
        raise InputError(f"{DRAFT_FOLDER}/{CONFIG} does not have the model_type of a draft head.")
    with describing(stored):
        model = build_drafter(config)
    weights = map_tensors(stored.tensors, model, stored.packed)
    check_fit(weights, model)
    return DraftHead(stored, config, model, weights)
