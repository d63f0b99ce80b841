"""Limits on a config's sizes. A model is built from them before its tensors can contradict them."""

import re

from mlx_assay.checkpoint.text import Config
from mlx_assay.errors import InputError

MAX_LAYERS = 1024
MAX_EXPERTS = 8192
MAX_WIDTH = 1 << 20
# By the end of a key. A list counts by its length.
_LIMITS = {
    r"(layers?|layer_types|block_types?|depth|_pattern)$": MAX_LAYERS,
    r"(experts|expert_num)$": MAX_EXPERTS,
    r"(hidden_size|n_embd|d_model|_dim|heads?|_rank|state_size|d_state|_factor)$": MAX_WIDTH,
}


def check_sizes(config: Config) -> None:
    for key, value in config.items():
        if isinstance(value, dict):
            if key.endswith(("config", "rope_parameters", "rope_scaling", "_attention")):
                check_sizes(value)
            continue
        size = len(value) if isinstance(value, list | str) else value
        limit = next((limit for pattern, limit in _LIMITS.items() if re.search(pattern, key)), None)
        limit = 1 if key == "partial_rotary_factor" else limit
        if limit and isinstance(size, int | float) and not size <= limit:
            raise InputError(
                f"{key[:80]} in config.json is past the limit of {limit:,}. "
                "Check that config.json and the weights come from the same model."
            )
