"""Phi-3-Vision and Phi-3.5-Vision: Phi-3, with image tokens from a CLIP tower run over tiles."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.config import CONTEXT_LIMIT
from mlx_assay.errors import InputError
from mlx_assay.models.decoder_config import decoder_deviations
from mlx_assay.models.families import phi3
from mlx_assay.models.families.clip import VisionTower, sanitize_tower
from mlx_assay.models.family import Deviation, Family
from mlx_assay.models.rope import rope_settings

_VISION = "model.vision_embed_tokens."
_VIT_L_14_336 = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_channels": 3,
    "image_size": 336,
    "patch_size": 14,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
}
# Microsoft's code has branches for other values, and no released checkpoint takes one.
_SETTINGS: dict[str, Config] = {
    "embd_layer": {
        "hd_transform_order": "sub_glb",
        "projection_cls": "mlp",
        "use_hd_transform": True,
        "with_learnable_separator": True,
    },
    "img_processor": {"name": "clip_vision_model", "layer_idx": -2, "type_feature": "patch"},
}


class ImageEmbedding(nn.Module):
    def __init__(self, tower: Config, hidden: int) -> None:
        super().__init__()
        self.tile, merged = tower["image_size"], 4 * tower["hidden_size"]
        self.img_processor = nn.Module()
        self.img_processor.vision_model = VisionTower(tower)
        self.glb_GN = mx.zeros((1, 1, merged))
        self.sub_GN = mx.zeros((1, 1, 1, merged))
        self.img_projection = [nn.Linear(merged, hidden), nn.GELU(), nn.Linear(hidden, hidden)]

    def __call__(self, pixel_values: mx.array, image_sizes: mx.array) -> mx.array:
        """`[images, views, 3, tile, tile]` and `[images, 2]` to `[all their tokens, hidden]`."""
        parts = []
        for views, (height, width) in zip(pixel_values, image_sizes.tolist(), strict=True):
            rows, columns = height // self.tile, width // self.tile
            if not 0 < rows * columns < len(views):
                raise InputError(f"image_sizes gives {rows} × {columns} tiles, which pixel_values lacks.")
            # The last layer's output is not used, and nor is the class token.
            patches = self.img_processor.vision_model(views[: 1 + rows * columns], depth=-1)[:, 1:]
            parts += [self._lines(patches[1:], rows, columns), self.glb_GN[0], self._lines(patches[:1], 1, 1)]
        tokens = mx.concatenate(parts)
        for layer in self.img_projection:
            tokens = layer(tokens)
        return tokens

    def _lines(self, tiles: mx.array, rows: int, columns: int) -> mx.array:
        """`[tiles, patches, channels]` to one picture's 2 × 2 blocks, with a separator after each row."""
        side = math.isqrt(tiles.shape[1]) // 2
        blocks = tiles.reshape(rows, columns, side, 2, side, 2, -1).transpose(0, 2, 1, 4, 3, 5, 6)
        grid = blocks.reshape(rows * side, columns * side, -1)
        separators = mx.repeat(self.sub_GN[0], len(grid), axis=0)
        return mx.concatenate([grid, separators], axis=1).flatten(0, 1)


class Phi3V(phi3.Phi3):
    """mlx-vlm opens it only with a head of its own, so a tied source is given one."""

    def __init__(self, config: Config) -> None:
        super().__init__(config | {"tie_word_embeddings": False})
        self.tied = bool(config.get("tie_word_embeddings"))
        self.model.vision_embed_tokens = ImageEmbedding(_tower(config), self.args.hidden_size)

    def __call__(
        self,
        inputs: mx.array,
        cache: list[Any] | None = None,
        input_embeddings: mx.array | None = None,
        pixel_values: Any = None,
        image_sizes: Any = None,
    ) -> mx.array:
        if input_embeddings is None:
            input_embeddings = self.embed(inputs, pixel_values, image_sizes)
        return super().__call__(inputs, cache, input_embeddings)

    def embed(self, ids: mx.array, pixel_values: Any = None, image_sizes: Any = None) -> mx.array:
        """Negative ids are the places of the images' tokens, which fill them in order."""
        if pixel_values is None:
            return self.model.embed_tokens(ids)
        if image_sizes is None or len(image_sizes) != len(pixel_values):
            raise InputError("Phi-3-Vision needs image_sizes: a height and a width for each image.")
        seen = self.model.vision_embed_tokens(mx.array(pixel_values), mx.array(image_sizes))
        rows, places = np.nonzero(np.array(ids) < 0)
        if len(places) != len(seen):
            raise InputError(f"The images take {len(seen)} tokens, and {len(places)} ids are negative.")
        embeddings = self.model.embed_tokens(mx.maximum(ids, 0))
        embeddings[mx.array(rows), mx.array(places)] = seen.astype(embeddings.dtype)
        return embeddings

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        weights = sanitize_tower(super().sanitize(weights), f"{_VISION}img_processor.")
        weights.pop(f"{_VISION}wte.weight", None)  # A second name for the token embedding.
        if self.tied:
            weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
        return weights


def _tower(config: Config) -> Config:
    given = config.get("vision_config") or {}
    return {key: given.get(key, default) for key, default in _VIT_L_14_336.items()}


def _measured_tower(checkpoint: Checkpoint) -> Config:
    """Microsoft's config does not describe the tower, so its sizes come from the tensors."""
    shapes = {
        name.removeprefix(f"{_VISION}img_processor.").removeprefix("vision_model."): tensor.shape
        for name, tensor in checkpoint.tensors.items()
    }
    try:
        width, _, patch, _ = shapes["embeddings.patch_embedding.weight"]
        positions = shapes["embeddings.position_embedding.weight"][0]
        intermediate = shapes["encoder.layers.0.mlp.fc1.weight"][0]
    except (KeyError, ValueError, IndexError):
        raise InputError(
            f"The checkpoint lacks a CLIP tower under {_VISION}img_processor. Download it again."
        ) from None
    return _VIT_L_14_336 | {
        "hidden_size": width,
        "intermediate_size": intermediate,
        "num_hidden_layers": len(
            {name.split(".")[2] for name in shapes if name.startswith("encoder.layers.")}
        ),
        "num_attention_heads": max(width // 64, 1),
        "image_size": patch * math.isqrt(max(positions - 1, 0)),
        "patch_size": patch,
    }


def translate_config(checkpoint: Checkpoint) -> Config:
    config = phi3.translate_config(checkpoint)
    for section, settings in _SETTINGS.items():
        given = config[section] if isinstance(config.get(section), dict) else {}
        for key, value in settings.items():
            if given.get(key, value) != value:
                raise InputError(
                    f"config.json's {section}.{key} is {given[key]!r}. Only {value!r} is supported."
                )
    if rope_settings(config)["type"] == "longrope":
        # Under its newer name, transformers cannot load the tokenizer of a model type that it does not know.
        config.pop("rope_parameters", None)
        added = ("rope_type", "original_max_position_embeddings")
        scaling = {key: value for key, value in config["rope_scaling"].items() if key not in added}
        config["rope_scaling"] = scaling | {"type": "su"}
    config["num_key_value_heads"] = config.get("num_key_value_heads") or config.get("num_attention_heads")
    return config | {"vision_config": {"model_type": "phi3_v"} | _measured_tower(checkpoint)}


def deviations(config: Config) -> Iterator[Deviation]:
    words = "prepares images differently, and puts their tiles in the wrong order if two or more are in a row"
    yield Deviation("image-tiles", "mlx-vlm", words)
    if _tower(config) != _VIT_L_14_336:
        words = "opens Phi-3-Vision only with a ViT-L/14 tower, and this one differs"
        yield Deviation("tower-size", "mlx-vlm", words)
    rope = rope_settings(config)
    if rope["type"] == "longrope":
        if rope["short_factor"] != rope["long_factor"] and CONTEXT_LIMIT not in config:
            words = "keeps its cache, which LongRoPE's long factors make stale, when a sequence grows"
            yield Deviation("longrope-cache", "mlx-vlm", words, rope["original_max_position_embeddings"])
        # Unlike mlx-lm, mlx-vlm does take the short factors for a short sequence.
        config = config | {"rope_scaling": rope | {"short_factor": rope["long_factor"]}}
    yield from decoder_deviations(config, "mlx-vlm")


def reference(checkpoint: Checkpoint) -> Any:
    from mlx_assay.models.torch_models.phi3_v import build_phi3_v

    return build_phi3_v(checkpoint.config, _measured_tower(checkpoint))


def image_inputs(checkpoint: Checkpoint, text: str, images: Sequence[Any]) -> dict[str, np.ndarray]:
    from mlx_assay.checkpoint.tokenizer import load_tokenizer
    from mlx_assay.models.vision.hd_tiles import Tiler, tiled_inputs, with_image_tags
    from mlx_assay.models.vision.images import image_settings

    tiler = Tiler.of(_measured_tower(checkpoint), image_settings(checkpoint))
    prompt = with_image_tags(text, len(images))
    if not checkpoint.has_tokenizer:
        # Bytes mean nothing to the model, but they serve to compare two runs of it.
        vocabulary = checkpoint.config["vocab_size"]
        return tiled_inputs(tiler, prompt, images, lambda part: [byte % vocabulary for byte in part.encode()])
    tokenizer = load_tokenizer(checkpoint.folder())
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        # Encoding adds BOS, which some templates write too.
        prompt = prompt.removeprefix(tokenizer.decode(tokenizer.encode("")))
    return tiled_inputs(tiler, prompt, images, tokenizer.encode)


FAMILY = Family(
    ("phi3_v",),
    Phi3V,
    translate_config,
    reference=reference,
    runtime="mlx-vlm",
    stock_differences=deviations,
    image_inputs=image_inputs,
)
