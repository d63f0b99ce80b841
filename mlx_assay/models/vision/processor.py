"""Inputs for a vision-language model, from transformers' processor for it.

mlx-vlm replaces `AutoProcessor` with one that runs a checkpoint's code unasked, so the class is chosen here.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import transformers
from PIL import Image
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.errors import InputError
from mlx_assay.models.vision.settings import within_ratio

# SmolVLM's own needs a further package for video, and treats images as the one that it extends.
_STAND_INS = {"SmolVLMProcessor": "Idefics3Processor"}


class _NoVideo:
    """transformers' video processors need torchvision, and a still image never reaches them."""

    def to_dict(self) -> dict[str, Any]:
        return {}


def processed_inputs(
    checkpoint: Checkpoint, text: str, images: Sequence[Image.Image]
) -> dict[str, np.ndarray]:
    processor, pictures = _load_processor(checkpoint), within_ratio(images)
    try:
        if processor.chat_template:
            content = [
                *({"type": "image", "image": image} for image in pictures),
                {"type": "text", "text": text},
            ]
            inputs = processor.apply_chat_template(
                [{"role": "user", "content": content}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        else:
            tags = "" if (tag := str(processor.image_token)) in text else tag * len(pictures)
            inputs = processor(text=tags + text, images=pictures or None, return_tensors="pt")
    except (ValueError, TypeError, IndexError, StopIteration) as error:
        raise InputError(
            f"The model's processor refuses this prompt and its images: {_first_line(error)} "
            "Leave image tags out of the prompt, or try one image."
        ) from None
    # One prompt has no padding to mask.
    return {name: np.asarray(value) for name, value in inputs.items() if name != "attention_mask"}


def _load_processor(checkpoint: Checkpoint) -> Any:
    stock = _processor_class(checkpoint)

    def check_argument(self: Any, name: str, argument: Any) -> Any:
        return (
            None if name == "video_processor" else stock.check_argument_for_proper_class(self, name, argument)
        )

    # The name stays, since transformers chooses some tokenizers by it.
    still: Any = type(stock.__name__, (stock,), {"check_argument_for_proper_class": check_argument})
    video = {"video_processor": _NoVideo()} if "video_processor" in stock.get_attributes() else {}
    try:
        return still.from_pretrained(checkpoint.folder(), trust_remote_code=False, **video)
    # The tokenizers library raises plain Exception for a damaged file.
    except Exception as error:
        raise InputError(
            f"Cannot load the image processor of {checkpoint.source.id}: {_first_line(error)} "
            "Check its tokenizer and processor files."
        ) from None


def _processor_class(checkpoint: Checkpoint) -> Any:
    files = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")
    model_type = checkpoint.config["model_type"]
    names = [
        *(checkpoint.json(file).get("processor_class") for file in files),
        PROCESSOR_MAPPING_NAMES.get(model_type),
    ]
    for name in map(str, names):
        found = getattr(transformers, _STAND_INS.get(name, name), None)
        if isinstance(found, type) and issubclass(found, transformers.ProcessorMixin):
            return found
    raise InputError(f"transformers has no processor for {model_type!r}. Give it images through mlx-vlm.")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
