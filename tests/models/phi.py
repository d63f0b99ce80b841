"""Small Phi checkpoints with the real ones' head size, tensor names and config spelling."""

import numpy as np

from tests import tiny

LIMIT, WINDOW = 32, 20
SIZES = {"hidden_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
MSCALE = 1.243163121016122


def longrope(pairs=48, **extra):
    """Factors over the range of Phi-3.5's."""
    short, long = np.geomspace(1.0, 2.84, pairs), np.geomspace(1.08, 64.8, pairs)
    return {"type": "longrope", "short_factor": short.tolist(), "long_factor": long.tolist(), **extra}


def save(folder, model_type="phi3", *, rope=None, microsoft=True, **overrides):
    """With `microsoft`, the config has the older keys and names remote code, as the Hub's do."""
    if rope is None:
        moe = {"short_mscale": 1.1, "long_mscale": MSCALE, "original_max_position_embeddings": LIMIT}
        rope = longrope(**moe) if model_type == "phimoe" else longrope()
    settings = SIZES | {"original_max_position_embeddings": LIMIT, "sliding_window": WINDOW}
    if model_type == "phimoe":
        settings |= {
            "num_local_experts": 4,
            "intermediate_size": 64,
            "attention_bias": True,
            "lm_head_bias": True,
        }
    tiny.save_model(folder, model_type, rope_scaling=dict(rope), rope_theta=1e4, **(settings | overrides))
    if microsoft:
        remote = {"AutoModelForCausalLM": "modeling_phi.Model"}
        tiny.edit_json(
            folder / "config.json",
            drop=["rope_parameters"],
            rope_scaling=rope or None,
            rope_theta=1e4,
            auto_map=remote,
        )
    return folder
