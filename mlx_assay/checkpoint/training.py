"""What training tools leave in a state dict: wrappers in the names, tensors of their own, empty shards."""

import re
from collections.abc import Mapping

from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.errors import InputError

# torch.compile, FSDP, activation checkpointing and Lightning wrap any module.
_ANYWHERE = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module|_forward_module"
    r"|_original_module)\."
)
# DDP and DeepSpeed, PEFT, and TRL's model with a value head wrap the whole.
_OUTSIDE = re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.)+")
_ONLY_FOR_TRAINING = re.compile(
    # Value heads, and the frozen or averaged copies of a model.
    r"(^|\.)(v_head|value_head|critic)\.|^(ref_model|reference_model|teacher(_model)?|ema(_model)?|model_ema)\."
    # The state of optimizers, losses and Transformer Engine.
    r"|^(optimizer|optim|lr_scheduler|loss(_fn|_fct)?|criterion)\.|(^|\.)(_extra_state|global_step|n_averaged)$"
    # Observers of quantization-aware training, and the counts that balance experts.
    r"|(^|\.)(\w+_fake_quant\w*|activation_post_process)\.|_quantizer\._amax$"
    r"|\.((local_)?tokens_per_expert|expert_(counts?|load|usage))$"
)


def without_wrappers(name: str) -> str:
    return _OUTSIDE.sub("", _ANYWHERE.sub("", name))


def is_only_for_training(name: str) -> bool:
    return _ONLY_FOR_TRAINING.search(name) is not None


def refuse_ungathered(tensors: Mapping[str, LazyTensor]) -> None:
    """ZeRO-3 leaves an empty tensor in each weight's place, and FSDP one rank's share of it, flattened."""
    for name, tensor in tensors.items():
        is_matrix = re.search(r"(_proj|embed_tokens|lm_head|wte|c_attn|lora_[AB](\.\w+)?)\.weight$", name)
        is_flat = len(tensor.shape) == 1 and (is_matrix or (not tensor.size and name.endswith(".weight")))
        if is_flat or re.search(r"(^|\.)_?flat_param(_\d+)?$", name):
            raise ungathered(f"{name} has the shape {list(tensor.shape)}")


def ungathered(sign: str) -> InputError:
    return InputError(
        f"The weights were never gathered from the ranks that trained them: {sign}.\n"
        "Save a full state dict, with DeepSpeed's zero_to_fp32.py or "
        "stage3_gather_16bit_weights_on_model_save, or FSDP's FULL_STATE_DICT."
    )
