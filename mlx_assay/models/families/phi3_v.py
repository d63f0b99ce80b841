"""Phi-3-Vision and Phi-3.5-Vision: Phi-3, with image tokens from a CLIP tower run over tiles.

In order: the MLX model, its config, the PyTorch reference, and the image processor.
"""

import copy
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.config import context_length
from mlx_assay.errors import InputError
from mlx_assay.models.decoder_config import LONGROPE_SETS, decoder_deviations
from mlx_assay.models.families import phi3
from mlx_assay.models.families.clip import VisionTower, sanitize_tower
from mlx_assay.models.family import Deviation, Family
from mlx_assay.models.rope import rope_settings

if TYPE_CHECKING:
    from PIL.Image import Image

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_DEVIATION = (0.26862954, 0.26130258, 0.27577711)
MAX_CROPS = 256
_TAG = re.compile(r"<\|image_(\d{1,9})\|>")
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
    except (KeyError, ValueError, IndexError) as error:
        raise InputError(
            f"The checkpoint lacks a CLIP tower under {_VISION}img_processor. Download it again."
        ) from error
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
    # No setting mends it. One crop would avoid the tiles, but the processor's code drops the token.
    words = "drops the BOS token after an image, and misorders its tiles if two or more are in a row"
    yield Deviation("image-tiles", "mlx-vlm", words)
    if _tower(config) != _VIT_L_14_336:
        words = "opens Phi-3-Vision only with a ViT-L/14 tower, and this one differs"
        yield Deviation("tower-size", "mlx-vlm", words)
    rope = rope_settings(config)
    if rope["type"] == "longrope":
        crosses = context_length(config) > rope["original_max_position_embeddings"]
        if rope["short_factor"] != rope["long_factor"] and crosses:
            words = "keeps its cache, which LongRoPE's long factors make stale, when a sequence grows"
            yield Deviation("longrope-cache", "mlx-vlm", words, rope["original_max_position_embeddings"])
    # Unlike mlx-lm, mlx-vlm does take the short factors for a short sequence.
    yield from (found for found in decoder_deviations(config, "mlx-vlm") if found.id != LONGROPE_SETS)


def reference(checkpoint: Checkpoint) -> Any:
    """The PyTorch model, from transformers' CLIP and Phi-3, so that Microsoft's remote code need not run."""
    import torch
    from torch import nn
    from transformers import CLIPVisionConfig, CLIPVisionModel, Phi3Config, Phi3ForCausalLM

    class TorchImageEmbedding(nn.Module):
        def __init__(self, tower: CLIPVisionConfig, hidden: int) -> None:
            super().__init__()
            self.tile, self.patches = tower.image_size, tower.image_size // tower.patch_size
            merged = 4 * tower.hidden_size
            self.img_processor = CLIPVisionModel(tower)
            self.glb_GN = nn.Parameter(torch.zeros(1, 1, merged))
            self.sub_GN = nn.Parameter(torch.zeros(1, 1, 1, merged))
            self.img_projection = nn.Sequential(
                nn.Linear(merged, hidden), nn.GELU(), nn.Linear(hidden, hidden)
            )

        def forward(self, pixel_values: torch.Tensor, image_sizes: torch.Tensor) -> torch.Tensor:
            """`[images, views, 3, tile, tile]` to `[all their tokens, hidden]`."""
            tokens = []
            for views, (height, width) in zip(pixel_values, image_sizes.tolist(), strict=True):
                rows, columns = height // self.tile, width // self.tile
                states = self.img_processor(
                    views[: 1 + rows * columns], output_hidden_states=True
                ).hidden_states
                whole, *tiles = states[-2][:, 1:].unflatten(1, (self.patches, self.patches))
                strips = [torch.cat(tiles[row * columns : (row + 1) * columns], dim=1) for row in range(rows)]
                tokens += [self._lines(torch.cat(strips)), self.glb_GN[0], self._lines(whole)]
            return self.img_projection(torch.cat(tokens))

        def _lines(self, grid: torch.Tensor) -> torch.Tensor:
            """`[height, width, channels]` to a token for each 2 × 2 block, and a separator after each row."""
            blocks = torch.cat([grid[down::2, across::2] for down in (0, 1) for across in (0, 1)], dim=-1)
            return torch.cat([part for row in blocks for part in (row, self.sub_GN[0, 0])])

    class TorchPhi3V(Phi3ForCausalLM):
        def __init__(self, config: Phi3Config, tower: CLIPVisionConfig) -> None:
            super().__init__(config)
            self.model.vision_embed_tokens = TorchImageEmbedding(tower, config.hidden_size)

        def forward(
            self,
            input_ids: torch.Tensor | None = None,
            pixel_values: torch.Tensor | None = None,
            image_sizes: torch.Tensor | None = None,
            **options: Any,
        ) -> Any:
            if input_ids is None or pixel_values is None:
                return super().forward(input_ids, **options)
            embeddings = self.model.embed_tokens(input_ids.clamp(min=0)).clone()
            embeddings[input_ids < 0] = self.model.vision_embed_tokens(pixel_values, image_sizes)
            return super().forward(inputs_embeds=embeddings, **options)

    dropped = ("model_type", "auto_map", "_attn_implementation", "quantization_config", "vision_config")
    values = {key: value for key, value in checkpoint.config.items() if key not in dropped} | {
        "pad_token_id": None
    }
    return TorchPhi3V(
        Phi3Config.from_dict(copy.deepcopy(values)), CLIPVisionConfig(**_measured_tower(checkpoint))
    )


@dataclass(frozen=True)
class Tiler:
    """The image processor: it makes a global view, and tiles of the image at a higher resolution."""

    tile: int
    """The side of a tile, in pixels."""
    patch: int
    crops: int
    """The most tiles that an image is cut into."""
    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def of(cls, tower: Config, settings: Config) -> "Tiler":
        """From the tower's config and `preprocessor_config.json`."""
        advice = "Mend preprocessor_config.json."
        crops = settings.get("num_crops", 4)
        if type(crops) is not int or not 1 <= crops <= MAX_CROPS:
            raise InputError(f"num_crops must be a whole number from 1 to {MAX_CROPS}. {advice}")
        try:
            mean = np.full(3, settings.get("image_mean") or CLIP_MEAN, np.float32)
            deviation = np.full(3, settings.get("image_std") or CLIP_DEVIATION, np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(f"image_mean and image_std must be three numbers each. {advice}") from error
        if not (deviation > 0).all():
            raise InputError(f"image_std must be positive. {advice}")
        return cls(tower["image_size"], tower["patch_size"], crops, mean, deviation)

    def cut(self, image: "Image") -> tuple[np.ndarray, tuple[int, int]]:
        """`[crops + 1, 3, tile, tile]`, and the height and width that the tiles cover.

        The global view comes first, then the tiles row by row, then zeros.
        """
        canvas = np.asarray(self._canvas(image.convert("RGB")), np.float32)
        pixels = ((canvas / 255 - self.mean) / self.deviation).transpose(2, 0, 1)
        _, height, width = pixels.shape
        rows, columns = height // self.tile, width // self.tile
        views = np.zeros((self.crops + 1, 3, self.tile, self.tile), np.float32)
        views[0] = _shrink(_shrink(pixels, 2, columns), 1, rows)
        tiles = pixels.reshape(3, rows, self.tile, columns, self.tile).transpose(1, 3, 0, 2, 4)
        views[1 : 1 + rows * columns] = tiles.reshape(-1, 3, self.tile, self.tile)
        return views, (height, width)

    def tokens(self, height: int, width: int) -> int:
        """The tiles and the global view, each row of both ended by a separator, with one more between."""
        side = self.tile // self.patch // 2
        rows, columns = side * height // self.tile, side * width // self.tile
        return rows * (columns + 1) + 1 + side * (side + 1)

    def _canvas(self, image: "Image") -> "Image":
        """The long side fills as many tiles as `crops` allows, and the short side is padded with white."""
        from PIL import Image

        if image.width < image.height:
            return self._canvas(image.transpose(Image.Transpose.TRANSPOSE)).transpose(
                Image.Transpose.TRANSPOSE
            )
        ratio = image.width / image.height
        columns = max(
            count for count in range(1, self.crops + 1) if count * math.ceil(count / ratio) <= self.crops
        )
        width = columns * self.tile
        height = max(int(width / ratio), 1)
        canvas = Image.new("RGB", (width, math.ceil(height / self.tile) * self.tile), "white")
        canvas.paste(
            image.resize((width, height), Image.Resampling.BILINEAR), (0, (canvas.height - height) // 2)
        )
        return canvas


def _shrink(pixels: np.ndarray, axis: int, factor: int) -> np.ndarray:
    """PyTorch's bicubic resize (a = -0.75, no antialiasing) by a whole factor. Pillow's differs in both.

    With an odd factor each sample falls on a pixel, and with an even one midway between two.
    """
    middles = np.arange(factor // 2, pixels.shape[axis], factor)
    if factor % 2:
        return pixels.take(middles, axis)
    before, left, right, after = (pixels.take(middles + step, axis, mode="clip") for step in (-2, -1, 0, 1))
    return (left + right) * np.float32(19 / 32) - (before + after) * np.float32(3 / 32)


def with_image_tags(text: str, images: int) -> str:
    """A text that does not place its images with `<|image_1|>` and so on gets them at its start."""
    tagged = {int(number) for number in _TAG.findall(text)}
    if not tagged:
        return "".join(f"<|image_{number + 1}|>\n" for number in range(images)) + text
    if tagged != set(range(1, images + 1)):
        raise InputError(
            f"The prompt's image tags are {sorted(tagged)}, and the number of images is {images}. "
            "Tag each image, from <|image_1|> on, or none."
        )
    return text


def tiled_inputs(
    tiler: Tiler, prompt: str, images: Sequence["Image"], encode: Callable[[str], list[int]]
) -> dict[str, np.ndarray]:
    """The k-th tag becomes as many ids of -k as its image takes, and its views come k-th.

    Each stretch of text is encoded on its own, as in training, so that BOS comes again after an image.
    """
    first, *rest = _TAG.split(prompt)
    ids, views, sizes = encode(first), [], []
    for number, text in zip(rest[::2], rest[1::2], strict=True):
        pixels, size = tiler.cut(images[int(number) - 1])
        views.append(pixels)
        sizes.append(size)
        ids += [-len(views)] * tiler.tokens(*size) + encode(text)
    seen = {"pixel_values": np.stack(views), "image_sizes": np.array(sizes)} if views else {}
    return {"input_ids": np.array([ids]), **seen}


def image_inputs(checkpoint: Checkpoint, text: str, images: Sequence[Any]) -> dict[str, np.ndarray]:
    from mlx_assay.checkpoint.tokenizer import load_tokenizer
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
    splits=True,
)
