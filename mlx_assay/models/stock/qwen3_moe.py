"""Qwen3-MoE: mlx-lm ignores YaRN. Its Mellum is the same model with it, if every layer has experts."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes, scaling_kind
from mlx_assay.transforms import Transform
from mlx_assay.transforms.retype import as_mellum

_EXPERTS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob")


def repair(config: Config) -> Transform | None:
    has_dense_layers = config.get("mlp_only_layers") or config["decoder_sparse_step"] != 1
    has_more = config["attention_bias"] or config["use_sliding_window"]
    if has_dense_layers or has_more or scaling_kind(config) not in ("yarn", "llama3"):
        return None
    # Both libraries demand a window, which no layer then uses.
    layers = {
        "layer_types": ["full_attention"] * config["num_hidden_layers"],
        "sliding_window": config["max_position_embeddings"],
    }
    return as_mellum(config, layers | {key: config[key] for key in _EXPERTS})


FIXES = Fixes(repair=repair, mends=("rope-scaling",), splits=True)
