"""transformers' CLIP, in the class that a checkpoint's tensors call for."""

import copy

import torch
from transformers import (
    CLIPConfig,
    CLIPModel,
    CLIPVisionConfig,
    CLIPVisionModel,
    CLIPVisionModelWithProjection,
)

from mlx_assay.checkpoint import Checkpoint


def build_clip(checkpoint: Checkpoint) -> torch.nn.Module:
    dropped = ("quantization_config", "_attn_implementation")
    values = copy.deepcopy({key: value for key, value in checkpoint.config.items() if key not in dropped})
    if values["model_type"] == "clip":
        return CLIPModel(CLIPConfig.from_dict(values))
    tower = (
        CLIPVisionModelWithProjection if "visual_projection.weight" in checkpoint.tensors else CLIPVisionModel
    )
    return tower(CLIPVisionConfig.from_dict(values))
