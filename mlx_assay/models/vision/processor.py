"""Inputs for a vision-language model, from transformers' processor for it, or else from mlx-vlm's."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.errors import InputError
from mlx_assay.models.fixes import fixes_for
from mlx_assay.models.vision.images import within_ratio
from mlx_assay.upstream.transformers.classes import still_image_processor

# SmolVLM's own needs a further package for video, and treats images as the one that it extends.
_STAND_INS = {"SmolVLMProcessor": "Idefics3Processor"}
# One prompt has no padding to mask, and nothing is trained.
_UNUSED = ("attention_mask", "labels")


def processed_inputs(
    checkpoint: Checkpoint, text: str, images: Sequence[Image.Image]
) -> dict[str, np.ndarray]:
    pictures = within_ratio(images)
    if stock := _processor_class(checkpoint):
        inputs = _by_transformers(stock, checkpoint, text, pictures)
    elif fixes_for(model_type := checkpoint.config["model_type"]).stock_inputs:
        # What mlx-vlm's processor gives is no input for PyTorch.
        raise InputError(
            f"transformers' processor for {model_type} is missing. Run `pip install torchvision`."
        )
    else:
        inputs = _by_mlx_vlm(checkpoint, text, pictures)
    return {
        name: np.array(value) for name, value in inputs.items() if name not in _UNUSED and value is not None
    }


def _processor_class(checkpoint: Checkpoint) -> Any:
    """Chosen here, since mlx-vlm replaces `AutoProcessor`. One that needs torchvision may be absent."""
    files = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")
    names = [checkpoint.json(file).get("processor_class") for file in files]
    for name in map(str, [*names, PROCESSOR_MAPPING_NAMES.get(checkpoint.config["model_type"])]):
        found = getattr(transformers, _STAND_INS.get(name, name), None)
        if isinstance(found, type) and issubclass(found, transformers.ProcessorMixin):
            return found
    return None


def _by_transformers(stock: Any, checkpoint: Checkpoint, text: str, images: list[Image.Image]) -> Any:
    folder = checkpoint.folder()
    with _loading(checkpoint):
        processor = still_image_processor(stock, folder)
    with _processing():
        if not processor.chat_template:
            tags = "" if (tag := str(processor.image_token)) in text else tag * len(images)
            inputs = processor(text=tags + text, images=images or None, return_tensors="pt")
        else:
            content = [
                *({"type": "image", "image": image} for image in images),
                {"type": "text", "text": text},
            ]
            inputs = processor.apply_chat_template(
                [{"role": "user", "content": content}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
    # Llama 4's gives bfloat16, which NumPy lacks.
    return {
        name: np.asarray(value.float() if "bfloat16" in str(getattr(value, "dtype", "")) else value)
        for name, value in inputs.items()
    }


def _by_mlx_vlm(checkpoint: Checkpoint, text: str, images: list[Image.Image]) -> Any:
    from mlx_vlm import prompt_utils, utils

    utils.get_model_and_args(checkpoint.config)  # Importing a definition registers its processor.
    with _without_code(checkpoint) as folder:
        with _loading(checkpoint):
            processor = utils.load_processor(folder, add_detokenizer=False, trust_remote_code=False)
        with _processing():
            prompt = prompt_utils.apply_chat_template(
                processor, checkpoint.config, text, num_images=len(images)
            )
            special = utils.should_add_special_tokens(checkpoint.config["model_type"], processor)
            return utils.prepare_inputs(processor, images, prompts=prompt, add_special_tokens=special)


@contextmanager
def _without_code(checkpoint: Checkpoint) -> Iterator[Path]:
    """A copy that holds and names no code: mlx-vlm's processors trust it by default."""

    def unmapped(section: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in section.items() if key != "auto_map"}

    source = checkpoint.folder()
    with tempfile.TemporaryDirectory(prefix="mlx-assay-") as folder:
        for name in ("config.json", *checkpoint.companions):
            if name.lower().endswith("config.json"):
                settings = json.loads(json.dumps(checkpoint.json(name)), object_hook=unmapped)
                Path(folder, name).write_text(json.dumps(settings))
            elif "/" not in name and not name.lower().endswith(".py"):
                shutil.copyfile(source / name, Path(folder, name))
        yield Path(folder)


def _loading(checkpoint: Checkpoint) -> Any:
    return _explained(f"Cannot load the processor of {checkpoint.source.id}", "Check its processor files.")


def _processing() -> Any:
    advice = "Leave image tags out of the prompt, or try one image."
    return _explained("The model's processor refuses this prompt and its images", advice)


@contextmanager
def _explained(problem: str, advice: str) -> Iterator[None]:
    try:
        yield
    # Processors, Jinja and the tokenizers library raise all kinds, down to plain Exception.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(f"{problem}: {cause}. {advice}") from error
