"""Say what a checkpoint is, where it is no finished language or vision-language model."""

import re
from collections.abc import Callable

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.quantized.grid import UINT8
from mlx_assay.checkpoint.tied import has_head
from mlx_assay.checkpoint.training import (
    is_only_for_training,
    refuse_ungathered,
    ungathered,
    without_wrappers,
)
from mlx_assay.errors import InputError

_ONLY = "Language, vision-language and embedding models, rerankers and Whisper convert."
_LORA = re.compile(r"\.lora_(embedding_)?[ABab](\.|$)")
_OTHER_TUNERS = re.compile(r"\.(ia3_l|hada_w\d|lokr_w\d|b?oft_R|vera_lambda)|^prompt_encoder\.")
_SCORER = re.compile(
    r"^(model\.)?(score|classifier|qa_outputs|(reward|regression|classification)_(head|layer))\."
)
_VALUE_HEAD = re.compile(r"^(v_head|value_head)\.")
_SCORES = re.compile(r"Classification|QuestionAnswering|MultipleChoice|Reward|Score|Critic")


def refuse_other_kinds(checkpoint: Checkpoint) -> None:
    """Those that the tensors give away, whatever the family."""
    tensors = {without_wrappers(name): tensor for name, tensor in checkpoint.tensors.items()}
    refuse_ungathered({name: tensor for name, tensor in tensors.items() if not is_only_for_training(name)})
    # Some families have a LoRA of their own. Only PEFT's wraps the layer, or comes with no model.
    wraps = any(".base_layer." in name for name in tensors)
    for pattern, what in ((_LORA, "LoRA"), (_OTHER_TUNERS, "PEFT adapter")):
        found = [name for name in tensors if pattern.search(name)]
        if found and len(found) == len(tensors):
            raise InputError(
                f"{checkpoint.source.id} holds only a {what}, saved as if it were a model. "
                "Save it with PeftModel.save_pretrained, which writes adapter_config.json."
            )
        if found and (wraps or any(name.startswith("base_model.") for name in checkpoint.tensors)):
            raise unmerged(what, found[0])
    architecture = _architecture(checkpoint)
    is_declared = bool(_SCORES.search(architecture))
    scorers = [name for name in tensors if _SCORER.search(name) or (is_declared and _VALUE_HEAD.search(name))]
    if scorers and (is_declared or not has_head(tensors)):
        last = max(scorers, key=lambda name: (name.endswith("weight"), "dense" not in name, name))
        labels = (*tensors[last].shape, 1)[0]
        kind = (
            "a reward model or a classifier with one score"
            if labels == 1
            else f"a classifier with {labels} labels"
        )
        named = f"{architecture}, with {last}" if is_declared else f"it has {last}, and no head"
        raise InputError(f"This is {kind} ({named}), which predicts no text. {_ONLY}")


def unmerged(what: str, tensor: str) -> InputError:
    return InputError(
        f"The weights hold a {what} that is not merged, such as {tensor}.\n"
        "Load this state into its PeftModel, and save `model.merge_and_unload()`. "
        "Or convert the adapter that `model.save_pretrained` writes."
    )


def kind_without_family(checkpoint: Checkpoint) -> str | None:
    """The refusal of a `model_type` that MLX lacks because it is another kind of model."""
    config, name = (
        checkpoint.config,
        _architecture(checkpoint) or str(checkpoint.config.get("model_type"))[:80],
    )
    if "_diffusers_version" in config:
        return f"This is a part of a diffusion model ({str(config.get('_class_name'))[:80]}). {_ONLY}"
    stacks = {
        stack
        for tensor in checkpoint.tensors
        for stack in re.findall(r"^(?:model\.)?(encoder|decoder)\.", tensor)
    }
    if config.get("is_encoder_decoder") is True or len(stacks) == 2:
        return f"This is an encoder-decoder model ({name}), which mlx-lm does not run. {_ONLY}"
    if re.search("ForCTC|ForSpeech|ForTextToS|ForAudio", name):
        return f"This is a speech or audio model ({name}). {_ONLY}"
    return None


def explained(checkpoint: Checkpoint, missing: list[str], surplus: list[str]) -> InputError | None:
    """The cause of a misfit, where the tensors that are missing or left over tell it."""

    def first(matches: Callable[[str], object]) -> str | None:
        return next(filter(matches, surplus), None)

    if lora := first(_LORA.search):
        return unmerged("LoRA", lora)
    if pruned := first(
        lambda name: name.endswith(("weight_orig", "weight_mask")) or ".parametrizations." in name
    ):
        return InputError(
            f"The weights still have a pruning mask or a parametrization on them, such as {pruned}. "
            "Make it permanent, with torch's prune.remove or remove_parametrizations, and save again."
        )
    if missing and all(len(tensor.shape) < 2 for tensor in checkpoint.tensors.values()):
        return ungathered("there is no matrix among them")
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype == UINT8 and tensor.shape[1:] == (1,) and name.endswith(".weight"):
            return InputError(
                f"{name} holds bitsandbytes' 4-bit codes, and their scales (quant_state) were not saved.\n"
                "Convert the adapter instead, or save the model with save_pretrained."
            )
    heads = list(filter(_is_of_head, missing))
    # A backbone's other names may be off too, since it has no prefix.
    is_bare = len(missing) - len(heads) == len(surplus)
    if heads and is_bare and not has_head(checkpoint.tensors):
        return InputError(
            f"This is a backbone or an embedding model: it has no {heads[0]}, so it predicts no text. "
            'If its head is the embedding, set "tie_word_embeddings": true in config.json.'
        )
    return None


def _is_of_head(name: str) -> bool:
    return has_head([f"{name.rpartition('.')[0]}.weight"])


def _architecture(checkpoint: Checkpoint) -> str:
    listed = checkpoint.config.get("architectures")
    return str(listed[0])[:80] if isinstance(listed, list) and listed else ""
