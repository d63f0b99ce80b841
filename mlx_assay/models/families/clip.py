"""CLIP: the vision tower alone, or the whole model with its text tower."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.errors import InputError
from mlx_assay.models.attention import Mask, join_heads, split_heads
from mlx_assay.models.decoder import activation
from mlx_assay.models.family import Family, Role, role_by_name

_SHARED = {"num_hidden_layers": 12, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "projection_dim": 512}
_VISION = _SHARED | {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 32,
}
_TEXT = _SHARED | {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "vocab_size": 49408,
    "max_position_embeddings": 77,
    "eos_token_id": 49407,
}
_PROJECTED = "CLIPVisionModelWithProjection"


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError("num_attention_heads must divide hidden_size")
        self.n_heads = heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))

    def __call__(self, x: mx.array, mask: Mask = None) -> mx.array:
        queries, keys, values = (
            split_heads(project(x), self.n_heads) for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        scale = queries.shape[-1] ** -0.5
        attended = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)
        return self.out_proj(join_heads(attended))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config["hidden_size"], config["intermediate_size"])
        self.fc2 = nn.Linear(config["intermediate_size"], config["hidden_size"])
        self.activate = activation(config["hidden_act"])

    def __call__(self, x: mx.array) -> mx.array:
        return self.fc2(self.activate(self.fc1(x)))


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.layer_norm1 = _norm(config)
        self.self_attn = Attention(config["hidden_size"], config["num_attention_heads"])
        self.layer_norm2 = _norm(config)
        self.mlp = MLP(config)

    def __call__(self, x: mx.array, mask: Mask = None) -> mx.array:
        x = x + self.self_attn(self.layer_norm1(x), mask)
        return x + self.mlp(self.layer_norm2(x))


def _norm(config: Config) -> nn.LayerNorm:
    return nn.LayerNorm(config["hidden_size"], float(config["layer_norm_eps"]))


class Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.layers = [Layer(config) for _ in range(config["num_hidden_layers"])]

    def __call__(self, x: mx.array, mask: Mask = None, *, depth: int | None = None) -> mx.array:
        for layer in self.layers[:depth]:
            x = layer(x, mask)
        return x


class VisionEmbeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, patch, size = config["hidden_size"], config["patch_size"], config["image_size"]
        self.image_shape = (config["num_channels"], size, size)
        self.class_embedding = mx.zeros(width)
        self.patch_embedding = nn.Conv2d(config["num_channels"], width, patch, stride=patch, bias=False)
        self.position_embedding = nn.Embedding((size // patch) ** 2 + 1, width)

    def __call__(self, pixels: mx.array) -> mx.array:
        """`[images, channels, size, size]`, as PyTorch takes them, to `[images, 1 + patches, width]`."""
        if pixels.shape[1:] != self.image_shape:
            raise InputError(f"Each image must be {list(self.image_shape)}, and is {list(pixels.shape[1:])}.")
        patches = self.patch_embedding(pixels.moveaxis(1, -1).astype(self.class_embedding.dtype)).flatten(
            1, 2
        )
        first = mx.broadcast_to(self.class_embedding, (len(pixels), 1, patches.shape[-1]))
        tokens = mx.concatenate([first, patches], axis=1)
        return tokens + self.position_embedding(mx.arange(tokens.shape[1]))


class VisionTower(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embeddings = VisionEmbeddings(config)
        self.pre_layrnorm = _norm(config)  # The checkpoints spell it so.
        self.encoder = Encoder(config)
        self.post_layernorm = _norm(config)

    def __call__(self, pixels: mx.array, *, depth: int | None = None) -> mx.array:
        """The hidden state after the layers `[:depth]`, with no final norm."""
        return self.encoder(self.pre_layrnorm(self.embeddings(pixels)), depth=depth)


class TextEmbeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.positions = config["max_position_embeddings"]
        self.token_embedding = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.position_embedding = nn.Embedding(self.positions, config["hidden_size"])

    def __call__(self, ids: mx.array) -> mx.array:
        if ids.shape[1] > self.positions:
            raise InputError(f"This model reads {self.positions} tokens at most. Shorten the text.")
        return self.token_embedding(ids) + self.position_embedding(mx.arange(ids.shape[1]))


class TextTower(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.end = config["eos_token_id"]
        self.embeddings = TextEmbeddings(config)
        self.encoder = Encoder(config)
        self.final_layer_norm = _norm(config)

    def __call__(self, ids: mx.array) -> mx.array:
        """`[texts, tokens]`, padded on the right, to the state at each text's end, `[texts, width]`."""
        hidden = self.final_layer_norm(self.encoder(self.embeddings(ids), "causal"))
        # OpenAI's configs give 2 by mistake. Their end token is the highest id.
        ends = (ids if self.end == 2 else ids == self.end).argmax(-1)
        return hidden[mx.arange(len(ids)), ends]


class Clip(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        whole = config["model_type"] == "clip"
        vision = _VISION | (config["vision_config"] if whole else config)
        projection = (_SHARED | config)["projection_dim"]
        self.vision_model = VisionTower(vision)
        if whole or _PROJECTED in (config.get("architectures") or ()):
            self.visual_projection = nn.Linear(vision["hidden_size"], projection, bias=False)
        if whole:
            text = _TEXT | config["text_config"]
            self.text_model = TextTower(text)
            self.text_projection = nn.Linear(text["hidden_size"], projection, bias=False)
            self.logit_scale = mx.array(0.0)

    def __call__(self, inputs: Any = None, cache: None = None, pixel_values: Any = None) -> mx.array:
        """The most processed output that this model gives for these inputs. See `outputs` for all."""
        outputs = self.outputs(inputs, pixel_values)
        names = ("logits_per_image", "image_embeds", "text_embeds", "last_hidden_state")
        return next(outputs[name] for name in names if name in outputs)

    def outputs(self, input_ids: Any = None, pixel_values: Any = None) -> dict[str, mx.array]:
        """What transformers' class of the same checkpoint returns, under the same names."""
        whole, found = "text_model" in self, {}
        if pixel_values is not None:
            hidden = self.vision_model(mx.array(pixel_values))
            pooled = self.vision_model.post_layernorm(hidden[:, 0])
            if whole:
                found["image_embeds"] = _unit(self.visual_projection(pooled))
            elif "visual_projection" in self:
                return {"last_hidden_state": hidden, "image_embeds": self.visual_projection(pooled)}
            else:
                return {"last_hidden_state": hidden, "pooler_output": pooled}
        if whole and input_ids is not None:
            found["text_embeds"] = _unit(self.text_projection(self.text_model(mx.array(input_ids))))
        if not found:
            raise InputError("CLIP needs pixel_values, or ids if it has a text tower.")
        if len(found) == 2:
            found["logits_per_image"] = (
                found["image_embeds"] @ found["text_embeds"].T * self.logit_scale.exp()
            )
        return found

    @property
    def layers(self) -> list[nn.Module]:
        return self.vision_model.encoder.layers

    def quant_predicate(self, path: str, module: nn.Module) -> bool:
        return not path.endswith("position_embedding")

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return sanitize_tower(weights, "")


def _unit(vectors: mx.array) -> mx.array:
    return vectors / mx.linalg.norm(vectors.astype(mx.float32), axis=-1, keepdims=True).astype(vectors.dtype)


def sanitize_tower(weights: dict[str, mx.array], owner: str) -> dict[str, mx.array]:
    """Put the tower under `{owner}vision_model.`, which transformers 5 leaves out, with channels last."""
    bare = tuple(owner + part for part in ("embeddings.", "pre_layrnorm.", "encoder.", "post_layernorm."))
    weights = {
        f"{owner}vision_model.{name.removeprefix(owner)}" if name.startswith(bare) else name: weight
        for name, weight in weights.items()
        if not name.endswith(".position_ids")
    }
    name = f"{owner}vision_model.embeddings.patch_embedding.weight"
    # A patch is square, and wider than it has channels.
    if name in weights and weights[name].shape[1] != weights[name].shape[2]:
        weights[name] = weights[name].moveaxis(1, -1)
    return weights


def translate_config(checkpoint: Checkpoint) -> Config:
    config = {key: value for key, value in checkpoint.config.items() if key != "_name_or_path"}
    if config["model_type"] != "clip":
        projected = "visual_projection.weight" in checkpoint.tensors
        return _VISION | config | {"architectures": [_PROJECTED if projected else "CLIPVisionModel"]}
    for key, defaults in (("vision_config", _VISION), ("text_config", _TEXT)):
        given, older = config.get(key) or {}, config.pop(f"{key}_dict", None)
        # As in transformers, the older key overrides the newer one, with its defaults too.
        config[key] = defaults | given if older is None else given | defaults | older
    return config


def role(path: str) -> Role:
    """Here the towers are the model, so their modules have a decoder's roles, and are quantized."""
    # Only the list itself is a tower. So MLX and PyTorch both count the text's blocks as the layers.
    if path == "vision_model.encoder.layers":
        return "tower"
    return "projector" if path.endswith("_projection") else role_by_name(path.removeprefix("vision_model."))


def reference(checkpoint: Checkpoint) -> Any:
    """transformers' CLIP, in the class that the checkpoint's tensors call for."""
    from transformers import (
        CLIPConfig,
        CLIPModel,
        CLIPVisionConfig,
        CLIPVisionModel,
        CLIPVisionModelWithProjection,
    )

    dropped = ("quantization_config", "_attn_implementation")
    values = copy.deepcopy({key: value for key, value in checkpoint.config.items() if key not in dropped})
    if values["model_type"] == "clip":
        return CLIPModel(CLIPConfig.from_dict(values))
    tower = (
        CLIPVisionModelWithProjection if "visual_projection.weight" in checkpoint.tensors else CLIPVisionModel
    )
    return tower(CLIPVisionConfig.from_dict(values))


def image_inputs(checkpoint: Checkpoint, text: str, images: Sequence[Any]) -> dict[str, np.ndarray]:
    """Square crops, and a caption for each line of the text. A vision tower alone takes no captions."""
    from transformers import CLIPImageProcessorPil

    from mlx_assay.models.vision.images import image_settings, within_ratio

    config = translate_config(checkpoint)
    side = config.get("vision_config", config)["image_size"]
    settings = image_settings(checkpoint) or {"size": {"shortest_edge": side}, "crop_size": side}
    processor = CLIPImageProcessorPil.from_dict(settings)
    pixels = {"pixel_values": processor(within_ratio(images), return_tensors="np")["pixel_values"]}
    if "text_config" not in config:
        return pixels
    return {"input_ids": _caption_ids(checkpoint, config["text_config"], text), **pixels}


def _caption_ids(checkpoint: Checkpoint, config: Config, text: str) -> np.ndarray:
    """`[captions, tokens]`. The text tower is causal, so what pads a caption after its end is never seen."""
    from mlx_assay.checkpoint.tokenizer import load_tokenizer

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


FAMILY = Family(
    ("clip", "clip_vision_model"), Clip, translate_config, role, reference, None, image_inputs=image_inputs
)
