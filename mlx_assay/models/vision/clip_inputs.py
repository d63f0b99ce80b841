"""CLIP's inputs: square crops, and captions."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from transformers import CLIPImageProcessorPil

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.models.vision.images import image_settings, within_ratio


def clip_inputs(
    checkpoint: Checkpoint, config: Config, text: str, images: Sequence[Image.Image]
) -> dict[str, np.ndarray]:
    """Each line of the text is a caption. A tower alone takes none."""
    side = config.get("vision_config", config)["image_size"]
    settings = image_settings(checkpoint) or {"size": {"shortest_edge": side}, "crop_size": side}
    processor = CLIPImageProcessorPil.from_dict(settings)
    pixels = {"pixel_values": processor(within_ratio(images), return_tensors="np")["pixel_values"]}
    if "text_config" not in config:
        return pixels
    return {"input_ids": _caption_ids(checkpoint, config["text_config"], text), **pixels}


def _caption_ids(checkpoint: Checkpoint, config: Config, text: str) -> np.ndarray:
    """`[captions, tokens]`. The text tower is causal, so what pads a caption after its end is never seen."""
    captions, limit = text.strip().splitlines() or [""], config["max_position_embeddings"]
    if checkpoint.has_tokenizer:
        rows = load_tokenizer(checkpoint.folder())(captions, truncation=True, max_length=limit)["input_ids"]
    else:
        # Bytes mean nothing to the model, but they serve to compare two runs of it.
        last = config["vocab_size"] - 1
        end = last if config["eos_token_id"] == 2 else min(config["eos_token_id"], last)
        rows = [[*(byte % last for byte in caption.encode()[: limit - 1]), end] for caption in captions]
    length = max(map(len, rows))
    return np.array([row + row[-1:] * (length - len(row)) for row in rows])
