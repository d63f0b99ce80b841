"""Solar Open: mlx-lm runs it as GLM-4-MoE, whose keys for dense layers it needs. It has no such layer."""

from mlx_assay.models.fixes import Fixes, unless_given

FIXES = Fixes(
    spell=lambda config: unless_given(
        config, first_k_dense_replace=0, intermediate_size=config["moe_intermediate_size"]
    )
)
