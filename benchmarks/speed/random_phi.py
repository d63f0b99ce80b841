"""Random checkpoints with the widths and on-disk names of Phi-3.5-mini and Phi-3.5-MoE, at any depth."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models

from mlx_assay.checkpoint.formats.safetensors import encode_header
from mlx_assay.checkpoint.tensor import BFLOAT16

VOCABULARY = 32064
Shapes = Iterator[tuple[str, tuple[int, ...]]]

_COMMON = {
    "vocab_size": VOCABULARY,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "max_position_embeddings": 131072,
    "original_max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
CONFIGS = {
    "phi3": {"hidden_size": 3072, "intermediate_size": 8192, "num_key_value_heads": 32},
    "phimoe": {
        "hidden_size": 4096,
        "intermediate_size": 6400,
        "num_key_value_heads": 8,
        "num_local_experts": 16,
        "num_experts_per_tok": 2,
        "attention_bias": True,
        "lm_head_bias": True,
    },
}


def _layer(model_type: str, hidden: int, inner: int) -> Shapes:
    yield "input_layernorm.weight", (hidden,)
    yield "post_attention_layernorm.weight", (hidden,)
    yield "self_attn.o_proj.weight", (hidden, hidden)
    if model_type == "phi3":
        yield "self_attn.qkv_proj.weight", (3 * hidden, hidden)
        yield "mlp.gate_up_proj.weight", (2 * inner, hidden)
        yield "mlp.down_proj.weight", (hidden, inner)
        return
    for name in ("input_layernorm", "post_attention_layernorm", "self_attn.o_proj"):
        yield f"{name}.bias", (hidden,)
    for name, rows in (("q", hidden), ("k", hidden // 4), ("v", hidden // 4)):
        yield f"self_attn.{name}_proj.weight", (rows, hidden)
        yield f"self_attn.{name}_proj.bias", (rows,)
    yield "block_sparse_moe.gate.weight", (16, hidden)
    for expert in range(16):
        for name, shape in (("w1", (inner, hidden)), ("w2", (hidden, inner)), ("w3", (inner, hidden))):
            yield f"block_sparse_moe.experts.{expert}.{name}.weight", shape


def _ends(model_type: str, hidden: int) -> Shapes:
    yield "model.embed_tokens.weight", (VOCABULARY, hidden)
    yield "model.norm.weight", (hidden,)
    yield "lm_head.weight", (VOCABULARY, hidden)
    if model_type == "phimoe":
        yield "model.norm.bias", (hidden,)
        yield "lm_head.bias", (VOCABULARY,)


def save_random_phi(folder: Path, model_type: str, layers: int) -> Path:
    """One shard a layer. The values repeat one random block, which is enough for timing."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": model_type, "num_hidden_layers": layers, **_COMMON, **CONFIGS[model_type]}
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    shards = [list(_ends(model_type, hidden))] + [
        [(f"model.layers.{layer}.{name}", shape) for name, shape in _layer(model_type, hidden, inner)]
        for layer in range(layers)
    ]
    block = (0.02 * np.random.default_rng(0).standard_normal(1 << 22)).astype(BFLOAT16).view(np.uint16)
    weight_map = {}
    for number, shapes in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        header, offsets = encode_header(((*entry, BFLOAT16) for entry in shapes), {"format": "pt"})
        weight_map |= dict.fromkeys(offsets, name)
        with (folder / name).open("wb") as file:
            file.write(header)
            for remaining in range(sum(math.prod(shape) for _, shape in shapes), 0, -block.size):
                file.write(block[:remaining])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    Tokenizer(models.WordLevel({"<unk>": 0}, "<unk>")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    factors = [1.0] * (hidden // 64)
    rope = {"type": "longrope", "short_factor": factors, "long_factor": factors}
    if model_type == "phimoe":
        rope |= {"short_mscale": 1.24, "long_mscale": 1.24, "original_max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": rope}))
    return folder
