"""Build a checkpoint's transformers model without its weights."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers.models.auto import modeling_auto

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.errors import InputError, UntrustedCode


def build_skeleton(
    checkpoint: Checkpoint, build: Callable[[Checkpoint], Any] | None, trust_remote_code: bool
) -> torch.nn.Module:
    """Parameters are on the meta device. Buffers, such as RoPE's frequencies, are real."""
    with init_empty_weights(include_buffers=False):
        model = build(checkpoint) if build else _from_transformers(checkpoint, trust_remote_code)
    return model.float().eval()


def _from_transformers(checkpoint: Checkpoint, trust_remote_code: bool) -> torch.nn.Module:
    # The tensors arrive as floats, however the checkpoint stores them.
    values = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    model_type = values.get("model_type")
    remote = model_type not in transformers.CONFIG_MAPPING
    if remote and "auto_map" not in values:
        raise InputError(f"transformers does not define {model_type!r}, so there is nothing to compare with.")
    if remote and not trust_remote_code:
        raise UntrustedCode(model_type)
    if remote:
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder(), trust_remote_code=True)
        return transformers.AutoModelForCausalLM.from_config(
            config, trust_remote_code=True, dtype=torch.float32, attn_implementation="eager"
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(values)))
    if "vision_config" in values and model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        auto = transformers.AutoModelForImageTextToText
    elif model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        auto = transformers.AutoModelForCausalLM
    else:
        auto = transformers.AutoModel
    build = partial(auto.from_config, trust_remote_code=False)
    # A few causal models, such as Mistral 4's, are in no auto class's list.
    causal = config_class.__name__.replace("Config", "ForCausalLM")
    if auto is transformers.AutoModel and hasattr(transformers, causal):
        build = getattr(transformers, causal)._from_config
    # SDPA needs no [heads, tokens, tokens] matrix, but it drops a soft cap without a word.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return build(
        config,
        dtype=torch.float32,
        attn_implementation="eager" if capped else None,
        experts_implementation="eager",
    )
