"""transformers' Phimoe, with LongRoPE's long factors restored."""

import copy

import torch
from transformers import AutoModelForCausalLM, PhimoeConfig

from mlx_assay.checkpoint import Config


def build_phimoe(config: Config) -> torch.nn.Module:
    values = {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}
    model = AutoModelForCausalLM.from_config(
        PhimoeConfig.from_dict(copy.deepcopy(values)), dtype=torch.float32, experts_implementation="eager"
    )
    # Version 5 puts the long factors in `inv_freq` past the limit, as version 4 and Microsoft's code do,
    # but then ignores that buffer and computes the short ones again.
    rotary = model.model.rotary_emb
    rotary.rope_init_fn = lambda _: (rotary.inv_freq, rotary.attention_scaling)
    return model
