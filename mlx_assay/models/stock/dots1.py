"""dots.llm1: mlx-lm ignores the window. Its Laguna has one, and routes in the same way without groups."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes, mixed_window, upper_window
from mlx_assay.transforms import Transform
from mlx_assay.transforms.moves import Rename
from mlx_assay.transforms.retype import as_laguna

_RENAMES = (
    Rename("shared_experts", "shared_expert"),
    Rename("mlp.gate.weight", "mlp.gate.proj.weight"),
    *(
        Rename(f"experts.{name}_proj.weight", f"switch_mlp.{name}_proj.weight")
        for name in ("gate", "up", "down")
    ),
)


def repair(config: Config) -> Transform | None:
    window, layers = mixed_window(config), range(config["num_hidden_layers"])
    if not (window and config["norm_topk_prob"] and config["n_group"] == config["topk_group"]):
        return None
    experts = {
        "mlp_layer_types": ["dense" if n < config["first_k_dense_replace"] else "sparse" for n in layers],
        "num_experts": config["n_routed_experts"],
        "moe_routed_scaling_factor": float(config["routed_scaling_factor"]),
        "shared_expert_intermediate_size": config["moe_intermediate_size"] * config["n_shared_experts"],
    }
    return as_laguna(config, window | experts, *_RENAMES)


FIXES = Fixes(
    deviations=upper_window, overrides=("sliding-window",), repair=repair, mends=("sliding-window",)
)
