"""Phi-3, Phi-3.5-mini and Phi-4: a Llama whose projections are fused."""

import mlx.core as mx
import mlx.nn as nn

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.models.decoder import Args, CausalLM, Layer, SelfAttention, gated
from mlx_assay.models.decoder_config import decoder_deviations, spelled_out
from mlx_assay.models.family import Family

_DEFAULTS = {
    "rope_theta": 10000.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
}


class Attention(SelfAttention):
    def __init__(self, args: Args) -> None:
        super().__init__(args)
        fused = (self.n_heads + 2 * self.n_kv_heads) * self.head_dim
        self.qkv_proj = nn.Linear(args.hidden_size, fused, bias=False)
        self.o_proj = nn.Linear(self.n_heads * self.head_dim, args.hidden_size, bias=False)

    def project(self, x: mx.array) -> list[mx.array]:
        queries, keys = self.n_heads * self.head_dim, self.n_kv_heads * self.head_dim
        return mx.split(self.qkv_proj(x), [queries, queries + keys], axis=-1)


class MLP(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(args.hidden_size, 2 * args.intermediate_size, bias=False)
        self.down_proj = nn.Linear(args.intermediate_size, args.hidden_size, bias=False)
        self.gated = gated(args.hidden_act)

    def __call__(self, x: mx.array) -> mx.array:
        return self.down_proj(self.gated(*mx.split(self.gate_up_proj(x), 2, axis=-1)))


class Phi3(CausalLM):
    def __init__(self, config: Config) -> None:
        args = Args.of(config)
        layers = range(args.num_hidden_layers)
        super().__init__(args, [Layer(args, Attention(args), MLP(args), args.sliding_window) for _ in layers])


def translate_config(checkpoint: Checkpoint) -> Config:
    return spelled_out(checkpoint, _DEFAULTS)


FAMILY = Family(
    ("phi3",), Phi3, translate_config, stock_differences=decoder_deviations, splits=True, shards=True
)
