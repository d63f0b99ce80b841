"""A draft head's decoder layers, as a short model of its family that transformers can run."""

import re
from dataclasses import replace

import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config, LazyTensor
from mlx_assay.checkpoint.tied import base_prefix
from mlx_assay.models.layouts import is_draft, is_shared_with_draft
from mlx_assay.upstream.transformers.classes import parsed_config


def short_model(checkpoint: Checkpoint, layers: dict[str, LazyTensor], final: LazyTensor) -> Checkpoint:
    """The model with the head's layers and final norm in place of its own."""
    prefix = base_prefix(checkpoint.tensors) or ""
    tensors = {
        name: final if re.fullmatch(rf"{re.escape(prefix)}norm(_f)?\.weight", name) else tensor
        for name, tensor in checkpoint.tensors.items()
        if not name.startswith(f"{prefix}layers.") and not is_draft(name, checkpoint.config)
    }
    parts = [
        (match, layers[name])
        for name in layers
        if (match := re.search(r"(?:layers|^mtp)\.(\d+)\.(.+)", name))
    ]
    numbers = sorted({int(match[1]) for match, _ in parts})
    for match, tensor in parts:
        # DeepSeek-V4's head mixes its streams at the end, with weights of its own.
        layer = "" if match[2].startswith("hc_head") else f"layers.{numbers.index(int(match[1]))}."
        if not is_shared_with_draft(match.string):
            tensors[f"{prefix}{layer}{match[2]}"] = tensor
    config = _short_config(checkpoint.config, len(numbers))
    if config["model_type"] == "deepseek_v4":
        config["layer_types"] = ["sliding_attention"]
    elif config["model_type"] == "glm5_next_text":
        config["hc_mult"] = 2
        tensors |= _plain_residuals(f"{prefix}layers.0", config["hidden_size"])
    if "text_config" in checkpoint.config:
        config = checkpoint.config | {"text_config": config}
    return replace(checkpoint, config=config, tensors=tensors)


def _plain_residuals(layer: str, size: int) -> dict[str, LazyTensor]:
    """GLM-5-Next's layers mix several streams, and its head has one. Two, mixed by zeros, stay that one."""
    shapes = {"fn": (8, 2 * size), "base": (8,), "scale": (3,)}
    return {
        f"{layer}.{mixer}.{name}": LazyTensor.of(np.zeros(shape, np.float32))
        for mixer in ("attn_hc", "ffn_hc")
        for name, shape in shapes.items()
    }


def _short_config(config: Config, depth: int) -> Config:
    """Of the decoder. A head's layers have attention, and the kind of MLP that the model's last layer has."""
    parsed = parsed_config(config).get_text_config()
    values = parsed.to_dict()
    # It is for the tokens' embeddings, and the head's layers are given states.
    if "embedding_multiplier" in values:
        values["embedding_multiplier"] = 1.0
    if kinds := values.get("mtp_layers_block_type"):
        return values | {"layers_block_type": kinds}
    # A list of limits has an entry for the head only if it is longer than the model.
    limits = {key: value for key, value in values.items() if key.endswith("_limit_list") and value}
    per_layer = {key: (*value[parsed.num_hidden_layers :], 0)[0] for key, value in limits.items()}
    per_layer |= {key: values[key][-1] for key in ("mlp_layer_types", "indexer_types") if values.get(key)}
    attention = [kind for kind in values.get("layer_types") or () if kind != "linear_attention"]
    per_layer["layer_types"] = (values.get("mtp_layer_types") or attention or ["full_attention"])[0]
    if "indexer_types" in per_layer:
        per_layer["indexer_types"] = "full"
    values |= {key: [value] * depth for key, value in per_layer.items()}
    return values | {"num_hidden_layers": depth, "mlp_only_layers": [], "decoder_sparse_step": 1}
