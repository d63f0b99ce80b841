"""Llama and Mistral."""

from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.models.decoder import Args, CausalLM, Layer, SelfAttention, gated
from mlx_assay.models.decoder_config import decoder_deviations, spelled_out
from mlx_assay.models.family import Deviation, Family

_DEFAULTS = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
}


class Attention(SelfAttention):
    def __init__(self, args: Args, bias: bool) -> None:
        super().__init__(args)
        self.q_proj = nn.Linear(args.hidden_size, self.n_heads * self.head_dim, bias)
        self.k_proj = nn.Linear(args.hidden_size, self.n_kv_heads * self.head_dim, bias)
        self.v_proj = nn.Linear(args.hidden_size, self.n_kv_heads * self.head_dim, bias)
        self.o_proj = nn.Linear(self.n_heads * self.head_dim, args.hidden_size, bias)

    def project(self, x: mx.array) -> list[mx.array]:
        return [self.q_proj(x), self.k_proj(x), self.v_proj(x)]


class MLP(nn.Module):
    def __init__(self, args: Args, bias: bool) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(args.hidden_size, args.intermediate_size, bias)
        self.up_proj = nn.Linear(args.hidden_size, args.intermediate_size, bias)
        self.down_proj = nn.Linear(args.intermediate_size, args.hidden_size, bias)
        self.gated = gated(args.hidden_act)

    def __call__(self, x: mx.array) -> mx.array:
        return self.down_proj(self.gated(self.gate_proj(x), self.up_proj(x)))


def build(config: Config) -> CausalLM:
    args = Args.of(config | {"partial_rotary_factor": 1.0})  # transformers' Llama ignores it.
    attention_bias, mlp_bias = bool(config.get("attention_bias")), bool(config.get("mlp_bias"))
    usual = "sliding_attention" if args.model_type == "mistral" else "full_attention"
    kinds = config.get("layer_types") or [usual] * args.num_hidden_layers
    windows = [args.sliding_window if kind == "sliding_attention" else None for kind in kinds]
    return CausalLM(
        args,
        [Layer(args, Attention(args, attention_bias), MLP(args, mlp_bias), window) for window in windows],
    )


def translate_config(checkpoint: Checkpoint) -> Config:
    defaults = _DEFAULTS[checkpoint.config["model_type"]]
    return spelled_out(checkpoint, {"rope_theta": 10000.0, "rms_norm_eps": 1e-6, **defaults})


def deviations(config: Config) -> Iterator[Deviation]:
    # mlx-lm takes a window only from layer_types, and fails on a list with no full layer.
    all_slide = config["model_type"] == "mistral" and not config.get("layer_types")
    return decoder_deviations(config, reads_window=not all_slide)


FAMILY = Family(
    ("llama", "mistral"), build, translate_config, stock_differences=deviations, splits=True, shards=True
)
