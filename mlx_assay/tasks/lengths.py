"""Prompt lengths at which a model's arithmetic changes, such as a sliding window, and probes past them."""

from typing import NamedTuple

import numpy as np

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.config import context_length, is_length, text_section
from mlx_assay.tasks.probes import Probe

_PAST = 64
MOST_TOKENS = 32768 + _PAST
# The most that a long prompt may cost without --long: tokens × weights, and attention scores.
_DEFAULT_PRODUCTS, _DEFAULT_SCORES = 3e11, 3e8


class Limit(NamedTuple):
    tokens: int
    name: str


def rope_scaling(config: Config) -> Config:
    section = text_section(config)
    scaling = section.get("rope_scaling") or section.get("rope_parameters")
    return scaling if isinstance(scaling, dict) else {}


def scales_rope(config: Config) -> bool:
    scaling = rope_scaling(config)
    return (scaling.get("type") or scaling.get("rope_type") or "default") != "default"


def limits(config: Config) -> set[Limit]:
    section, scaling = text_section(config), rope_scaling(config)
    found = {"attention chunk": section.get("attention_chunk_size")}
    if section.get("use_sliding_window", True):
        found["sliding window"] = section.get("sliding_window")
    if scales_rope(config):
        key = "original_max_position_embeddings"
        found["RoPE limit"] = section.get(key) or scaling.get(key)
    return {Limit(tokens, name) for name, tokens in found.items() if is_length(tokens)}


def reachable_limits(source: Config, folder: Config) -> list[Limit]:
    """The limits of either config that a prompt can pass within the source's context."""
    return sorted(limit for limit in limits(source) | limits(folder) if limit.tokens < context_length(source))


def length_probes(
    source: Config, folder: Config, short: Probe, windows: list[Probe], weights: int, *, long: bool
) -> list[Probe]:
    """The probes to run beside `short`, for a model with this many `weights`.

    Without `long`, a long prompt runs only when it is cheap, or when the window or RoPE settings changed.
    """
    context, section = context_length(source), text_section(source)
    reachable = reachable_limits(source, folder)
    long_factors = [
        (rope_scaling(c).get("long_factor"), rope_scaling(c).get("long_mscale")) for c in (source, folder)
    ]
    suspect = limits(source) != limits(folder) or long_factors[0] != long_factors[1]
    heads = section.get("num_hidden_layers", 1) * section.get("num_attention_heads", 1)

    def affordable(tokens: int) -> bool:
        cheap = tokens * weights <= _DEFAULT_PRODUCTS and heads * tokens**2 <= _DEFAULT_SCORES
        return tokens <= MOST_TOKENS and (long or cheap or (suspect and tokens <= 4096 + _PAST))

    lengths = (
        min(limit.tokens + _PAST, context) for limit in reachable if limit.tokens >= len(short.ids) - 8
    )
    longest = max(filter(affordable, lengths), default=0)
    text = np.concatenate([window.ids for window in windows])
    probes = [Probe.of("long", np.resize(text, longest), keep=_PAST)] if longest else []
    # LongRoPE changes every position once a prompt passes its limit, so one prompt must stay within it.
    within = {limit.tokens for limit in reachable if limit.name == "RoPE limit"}
    probes += [Probe.of("short", short.ids[:tokens]) for tokens in sorted(within) if tokens < len(short.ids)]
    return probes
