"""ERNIE 4.5 MoE: mlx-lm drops the router's bias. Its Bailing MoE has one, and RoPE scaling too."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import Fixes
from mlx_assay.transforms import Transform
from mlx_assay.transforms.moves import Rename
from mlx_assay.transforms.retype import as_bailing_moe

_BIAS = "moe_statics.e_score_correction_bias"


def deviations(config: Config) -> Iterator[Deviation]:
    words = "drops the router's e_score_correction_bias, and so may choose other experts"
    yield Deviation("router-bias", "mlx-lm", words)


def repair(config: Config) -> Transform | None:
    first, last = config["moe_layer_start_index"], config.get("moe_layer_end_index", -1)
    experts_to_the_end = config["moe_layer_interval"] == 1 and type(first) is type(last) is int
    if config["use_bias"] or not experts_to_the_end or 0 <= last < config["num_hidden_layers"] - 1:
        return None
    experts = {
        "num_experts": config["moe_num_experts"],
        "num_experts_per_tok": config["moe_k"],
        "num_shared_experts": config["moe_num_shared_experts"],
        "moe_intermediate_size": config["moe_intermediate_size"],
        "first_k_dense_replace": first,
        "moe_router_enable_expert_bias": True,
    }
    # Baidu's files hold the bias beside the router, and transformers holds it inside.
    renames = (Rename(f"{place}.{_BIAS}", "mlp.gate.expert_bias", -1) for place in ("mlp.gate", "mlp"))
    return as_bailing_moe(config, experts, *renames, rope_traditional=True, needs=_BIAS)


FIXES = Fixes(deviations=deviations, repair=repair, mends=("router-bias",))
