"""Whisper (Radford et al., arXiv 2212.04356), under OpenAI's names, which mlx-audio and mlx-whisper take."""

import math
import re
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Config
from mlx_assay.models.attention import join_heads, split_heads
from mlx_assay.upstream.source_text import transformers_defaults

HEADS = "alignment_heads"
"""mlx-whisper reads them from a tensor of this name, and mlx-audio from this key of the generation config."""
POSITIONS = "encoder._positional_embedding"
"""Both runtimes compute this table, and both take a stored one in its place."""

SIZES = {
    "n_mels": "num_mel_bins",
    "n_audio_ctx": "max_source_positions",
    "n_audio_state": "d_model",
    "n_audio_head": "encoder_attention_heads",
    "n_audio_layer": "encoder_layers",
    "n_vocab": "vocab_size",
    "n_text_ctx": "max_target_positions",
    "n_text_state": "d_model",
    "n_text_head": "decoder_attention_heads",
    "n_text_layer": "decoder_layers",
}
"""OpenAI's keys, each with transformers'."""
_RENAMES = {
    r"^model\.": "",
    r"encoder\.embed_positions\.weight": POSITIONS,
    r"embed_positions\.weight": "positional_embedding",
    r"embed_tokens": "token_embedding",
    r"encoder\.layer_norm": "encoder.ln_post",
    r"decoder\.layer_norm": "decoder.ln",
    r"\.layers\.": ".blocks.",
    r"self_attn": "attn",
    r"encoder_attn": "cross_attn",
    r"final_layer_norm": "mlp_ln",
    r"_layer_norm": "_ln",
    r"\.fc": ".mlp",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"out_proj": "out",
}


def sizes_of(config: Config) -> dict[str, int]:
    """Under OpenAI's keys, from a config in either spelling. mlx-audio tells the two apart in this way."""
    if "d_model" in config or "encoder_layers" in config:
        config = {ours: (transformers_defaults("whisper") | config)[theirs] for ours, theirs in SIZES.items()}
    return {key: config[key] for key in SIZES}


class WhisperAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError("the number of heads must divide d_model")
        self.n_heads = heads
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.value, self.out = nn.Linear(width, width), nn.Linear(width, width)

    def __call__(self, x: mx.array, seen: mx.array, mask: str | None = None) -> mx.array:
        projected = (self.query(x), self.key(seen), self.value(seen))
        queries, keys, values = (split_heads(each, self.n_heads) for each in projected)
        scale = keys.shape[-1] ** -0.5
        return self.out(
            join_heads(mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask))
        )


class WhisperBlock(nn.Module):
    def __init__(self, width: int, heads: int, *, decodes: bool) -> None:
        super().__init__()
        self.attn_ln, self.attn = nn.LayerNorm(width), WhisperAttention(width, heads)
        if decodes:
            self.cross_attn_ln, self.cross_attn = nn.LayerNorm(width), WhisperAttention(width, heads)
        self.mlp_ln = nn.LayerNorm(width)
        self.mlp1, self.mlp2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def __call__(self, x: mx.array, audio: mx.array | None = None) -> mx.array:
        normed = self.attn_ln(x)
        x = x + self.attn(normed, normed, None if audio is None else "causal")
        if audio is not None:
            x = x + self.cross_attn(self.cross_attn_ln(x), audio)
        return x + self.mlp2(nn.gelu(self.mlp1(self.mlp_ln(x))))


def sinusoids(length: int, width: int) -> mx.array:
    """The table that the runtimes compute, in their float16."""
    angles = mx.arange(length)[:, None] * mx.exp(-math.log(10_000) / (width // 2 - 1) * mx.arange(width // 2))
    return mx.concatenate([angles.sin(), angles.cos()], axis=1).astype(mx.float16)


class WhisperEncoder(nn.Module):
    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__()
        width, heads = sizes["n_audio_state"], sizes["n_audio_head"]
        self.conv1 = nn.Conv1d(sizes["n_mels"], width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self._positional_embedding = mx.zeros((sizes["n_audio_ctx"], width))
        self.blocks = [WhisperBlock(width, heads, decodes=False) for _ in range(sizes["n_audio_layer"])]
        self.ln_post = nn.LayerNorm(width)

    def __call__(self, features: mx.array) -> mx.array:
        """`[clips, mels, frames]`, as PyTorch takes them, to `[clips, frames / 2, width]`."""
        x = features.swapaxes(1, 2).astype(self.conv1.weight.dtype)
        x = nn.gelu(self.conv2(nn.gelu(self.conv1(x))))
        x = x + (self._positional_embedding if "_positional_embedding" in self else sinusoids(*x.shape[1:]))
        for block in self.blocks:
            x = block(x)
        return self.ln_post(x)


class WhisperDecoder(nn.Module):
    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__()
        width, heads = sizes["n_text_state"], sizes["n_text_head"]
        self.token_embedding = nn.Embedding(sizes["n_vocab"], width)
        self.positional_embedding = mx.zeros((sizes["n_text_ctx"], width))
        self.blocks = [WhisperBlock(width, heads, decodes=True) for _ in range(sizes["n_text_layer"])]
        self.ln = nn.LayerNorm(width)

    def __call__(self, ids: mx.array, audio: mx.array) -> mx.array:
        x = self.token_embedding(ids) + self.positional_embedding[: ids.shape[1]]
        for block in self.blocks:
            x = block(x, audio)
        return self.token_embedding.as_linear(self.ln(x))


class Whisper(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.encoder, self.decoder = WhisperEncoder(sizes_of(config)), WhisperDecoder(sizes_of(config))

    def __call__(self, input_ids: mx.array, input_features: mx.array) -> mx.array:
        """Logits `[clips, tokens, vocabulary]`."""
        return self.decoder(input_ids, self.encoder(input_features))

    def outputs(self, input_ids: mx.array, input_features: mx.array, audio: mx.array) -> dict[str, mx.array]:
        """The two halves apart, for one clip: the decoder hears `audio`, and not this encoder's states."""
        return {"encoder": self.encoder(input_features)[0], "decoder": self.decoder(input_ids, audio)[0]}

    @property
    def layers(self) -> list[nn.Module]:
        return self.decoder.blocks

    @staticmethod
    def valid_parameter_filter(module: Any, key: str, value: Any) -> bool:
        return key == "_positional_embedding" or nn.Module.valid_parameter_filter(module, key, value)

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """Other converters store no `HEADS` or `POSITIONS`, so the model has each only if the weights do."""
        if any(".layers." in name for name in weights):
            weights = {
                _openai_name(name): weight.swapaxes(1, 2) if weight.ndim == 3 else weight
                for name, weight in weights.items()
                if not name.startswith("proj_out.")
            }
        if HEADS in weights:
            self[HEADS] = mx.zeros(weights[HEADS].shape, mx.int32)
        if POSITIONS not in weights:
            self.encoder.pop("_positional_embedding", None)
        return weights


def _openai_name(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
