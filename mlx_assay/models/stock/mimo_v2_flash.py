"""MiMo-V2-Flash: mlx-lm reads its makers' config, which transformers has respelled."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import (
    Fixes,
    entries_equal,
)


def spell(config: Config) -> Config:
    if "hybrid_layer_pattern" in config:
        # Its authors count the tokens before the query, and mlx-lm counts the query too.
        return {"sliding_window_size": config["sliding_window_size"] + 1}
    return {
        "hybrid_layer_pattern": list(map(int, entries_equal(config, "layer_types", "sliding_attention"))),
        "moe_layer_freq": list(map(int, entries_equal(config, "mlp_layer_types", "sparse"))),
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "sliding_window_size": config["sliding_window"],
        "n_shared_experts": None,
        "layernorm_epsilon": config["rms_norm_eps"],
        "swa_rope_theta": config["rope_local_base_freq"],
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        **{f"swa_{key}": config[key] for key in ("num_attention_heads", "head_dim", "v_head_dim")},
    }


FIXES = Fixes(spell=spell)
