"""Read a config's text section and context length, and refuse sizes that no model has."""

import re
from typing import Any, TypeGuard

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

CONTEXT_LIMIT = "context_limit"
"""The key under which a capped config gives the most tokens that it is right for."""
CONTEXT_KEYS = (CONTEXT_LIMIT, "max_position_embeddings", "n_positions", "max_seq_len")


def text_section(config: Config) -> Config:
    """The text model's settings, with those of the whole model where it has none."""
    return config | config["text_config"] if isinstance(config.get("text_config"), dict) else config


def with_setting(config: Config, key: str, value: object) -> Config:
    """Set a key at the top level and in `text_config`, because runtimes differ in which they read."""
    text = config.get("text_config")
    return config | {key: value} | ({"text_config": text | {key: value}} if isinstance(text, dict) else {})


def with_type(config: Config, model_type: str) -> Config:
    """The config as another family's. It no longer names any code of the checkpoint's own."""
    return {key: value for key, value in config.items() if key != "auto_map"} | {"model_type": model_type}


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


def context_length(config: Config) -> int:
    section = text_section(config)
    return next((section[key] for key in CONTEXT_KEYS if is_length(section.get(key))), 1 << 30)


def is_length(value: Any) -> TypeGuard[int]:
    return type(value) is int and value > 1
