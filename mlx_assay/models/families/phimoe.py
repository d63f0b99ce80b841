"""Phi-3.5-MoE: sparsemixer routing over stacked experts, with LayerNorm and biases."""

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchGLU

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.models.attention import Mask
from mlx_assay.models.decoder import Args, CausalLM, gated
from mlx_assay.models.decoder_config import decoder_deviations, spelled_out
from mlx_assay.models.families.llama import Attention
from mlx_assay.models.family import Family

_DEFAULTS = {
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "num_local_experts": 16,
    "num_experts_per_tok": 2,
    "router_jitter_noise": 0.01,
}
_EXPERT_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def sparsemixer(logits: mx.array, jitter: float) -> tuple[mx.array, mx.array]:
    """Two experts and their weights, each `[..., 2]`, for router logits `[..., experts]`.

    A weight is a softmax over the logits within 2 × jitter of the chosen one. The two need not sum to 1.
    """
    logits = logits.astype(mx.float32)
    remaining, experts, weights = logits, [], []
    for _ in range(2):
        expert = mx.stop_gradient(remaining.argmax(-1, keepdims=True))
        top = remaining.max(-1, keepdims=True)
        far = (top - logits) / mx.maximum(logits.abs(), top) > 2 * jitter
        shares = mx.softmax(mx.where(mx.stop_gradient(far), -mx.inf, remaining), axis=-1)
        experts.append(expert)
        weights.append(mx.take_along_axis(shares, expert, -1))
        remaining = mx.where(mx.arange(logits.shape[-1]) == expert, -mx.inf, remaining)
    return mx.concatenate(experts, -1), mx.concatenate(weights, -1)


class Mixture(nn.Module):
    def __init__(self, args: Args, experts: int, jitter: float) -> None:
        super().__init__()
        self.jitter = jitter
        self.gate = nn.Linear(args.hidden_size, experts, bias=False)
        activate = gated(args.hidden_act)
        self.switch_mlp = SwitchGLU(
            args.hidden_size, args.intermediate_size, experts, lambda up, gate: activate(gate, up)
        )

    def __call__(self, x: mx.array) -> mx.array:
        experts, weights = sparsemixer(self.gate(x), self.jitter)
        # On a CPU, gather_mm takes float32 only.
        outputs = self.switch_mlp(x.astype(mx.float32) if mx.default_device() == mx.cpu else x, experts)
        return (outputs * weights[..., None]).sum(-2).astype(x.dtype)


class Layer(nn.Module):
    def __init__(self, args: Args, mixture: Mixture) -> None:
        super().__init__()
        self.window = args.sliding_window
        self.input_layernorm = nn.LayerNorm(args.hidden_size, args.rms_norm_eps)
        self.self_attn = Attention(args, bias=True)
        self.post_attention_layernorm = nn.LayerNorm(args.hidden_size, args.rms_norm_eps)
        self.block_sparse_moe = mixture

    def __call__(self, x: mx.array, mask: Mask = None, cache: Any = None) -> mx.array:
        x = x + self.self_attn(self.input_layernorm(x), mask, cache)
        return x + self.block_sparse_moe(self.post_attention_layernorm(x))


class PhiMoE(CausalLM):
    """mlx-lm opens it only with biases and a head of its own, so a source without them is given both."""

    def __init__(self, config: Config) -> None:
        config = _DEFAULTS | config
        args = Args.of(config | {"partial_rotary_factor": 1.0})  # transformers' Phimoe ignores it.
        if config["num_experts_per_tok"] != 2:
            raise ValueError("sparsemixer takes two experts, so num_experts_per_tok must be 2")
        experts, jitter = config["num_local_experts"], config["router_jitter_noise"]
        layers = [Layer(args, Mixture(args, experts, jitter)) for _ in range(args.num_hidden_layers)]
        super().__init__(args, layers, nn.LayerNorm)
        self.lm_head = nn.Linear(args.hidden_size, args.vocab_size)
        self.experts = experts
        self.attention_bias, self.lm_head_bias = config.get("attention_bias"), config.get("lm_head_bias")

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        weights = super().sanitize(weights)
        if self.args.tie_word_embeddings:
            weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
        unbiased = [] if self.lm_head_bias else ["lm_head"]
        for index in range(self.args.num_hidden_layers):
            layer = f"model.layers.{index}"
            _stack_experts(weights, layer, self.experts)
            unbiased += [] if self.attention_bias else [f"{layer}.self_attn.{name}_proj" for name in "qkvo"]
        dtype = weights["model.norm.weight"].dtype
        for module in unbiased:
            weights.setdefault(f"{module}.bias", mx.zeros(weights[f"{module}.weight"].shape[0], dtype))
        return weights


def _stack_experts(weights: dict[str, mx.array], layer: str, experts: int) -> None:
    """From Microsoft's one tensor an expert, or from the fused tensors that transformers 5 holds."""
    mixture = f"{layer}.block_sparse_moe"
    if f"{layer}.mlp.experts.gate_up_proj" in weights:
        gate, up = mx.split(weights.pop(f"{layer}.mlp.experts.gate_up_proj"), 2, axis=1)
        stacked = {
            "gate_proj": gate,
            "up_proj": up,
            "down_proj": weights.pop(f"{layer}.mlp.experts.down_proj"),
        }
        weights |= {f"{mixture}.switch_mlp.{name}.weight": weight for name, weight in stacked.items()}
        weights[f"{mixture}.gate.weight"] = weights.pop(f"{layer}.mlp.router.weight")
    for name, stored in _EXPERT_NAMES.items():
        for part in ("weight", "scales", "biases"):
            names = [f"{mixture}.experts.{expert}.{stored}.{part}" for expert in range(experts)]
            if any(name in weights for name in names):
                weights[f"{mixture}.switch_mlp.{name}.{part}"] = mx.stack(list(map(weights.pop, names)))


def translate_config(checkpoint: Checkpoint) -> Config:
    return spelled_out(checkpoint, _DEFAULTS)


def reference(checkpoint: Checkpoint) -> Any:
    """transformers' Phimoe, with LongRoPE's long factors restored."""
    import torch
    from transformers import AutoModelForCausalLM, PhimoeConfig

    from mlx_assay.upstream.transformers.classes import use_stored_frequencies

    dropped = ("quantization_config", "auto_map")
    values = copy.deepcopy({key: value for key, value in checkpoint.config.items() if key not in dropped})
    model = AutoModelForCausalLM.from_config(
        PhimoeConfig.from_dict(values), dtype=torch.float32, experts_implementation="eager"
    )
    use_stored_frequencies(model.model.rotary_emb)
    return model


FAMILY = Family(
    ("phimoe",),
    PhiMoE,
    translate_config,
    reference=reference,
    stock_differences=decoder_deviations,
    splits=True,
    shards=True,
)
