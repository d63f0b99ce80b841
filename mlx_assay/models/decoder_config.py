"""Configs of our decoders: the defaults to write for stock runtimes, and what those still get wrong."""

import math
from collections.abc import Iterator

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.config import CONTEXT_LIMIT
from mlx_assay.errors import InputError
from mlx_assay.models.config import portable_config
from mlx_assay.models.family import Deviation
from mlx_assay.models.rope import longrope_gain, rope_settings


def spelled_out(checkpoint: Checkpoint, defaults: Config) -> Config:
    """The portable config with transformers' defaults written in, since mlx-lm's differ or are missing."""
    config = portable_config(checkpoint)
    config |= {key: value for key, value in defaults.items() if key not in config}
    if isinstance(config.get("rope_scaling"), dict):
        settings = rope_settings(config)
        config["rope_scaling"] |= {"type": settings["type"], "rope_type": settings["type"]}
        if settings["type"] in ("longrope", "llama3", "yarn"):
            original = {"original_max_position_embeddings": settings["original_max_position_embeddings"]}
            config["rope_scaling"] |= original
            config |= original if settings["type"] == "longrope" else {}
    return config


def cap_context(config: Config) -> Config:
    """A LongRoPE config for the original length only, on which stock runtimes are exact.

    They always take the long factors, so those become the short ones.
    """
    settings = rope_settings(config)
    if settings["type"] != "longrope":
        raise InputError("--cap-context is for models with LongRoPE, and this has none. Leave it out.")
    limit = settings["original_max_position_embeddings"]
    short = {"long_factor": settings["short_factor"]}
    capped = config | {CONTEXT_LIMIT: limit}
    # Without mscales, stock runtimes derive the attention gain from max_position_embeddings: it must stay.
    if "short_mscale" in settings:
        short["long_mscale"] = settings["short_mscale"]
        capped["max_position_embeddings"] = limit
    return capped | {
        key: config[key] | short for key in ("rope_scaling", "rope_parameters") if config.get(key)
    }


def decoder_deviations(
    config: Config, runtime: str = "mlx-lm", *, reads_window: bool = False
) -> Iterator[Deviation]:
    """What the stock definitions of our decoders get wrong. `reads_window` if this one applies the window."""
    settings, window = rope_settings(config), config.get("sliding_window")
    context = config.get(CONTEXT_LIMIT) or config.get("max_position_embeddings") or math.inf
    if window and window < context and not reads_window:
        yield Deviation("sliding-window", runtime, "ignores this model's sliding window", from_tokens=window)
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        yield Deviation("activation", runtime, f"runs SiLU in place of this model's {activation}")
    if "rope_theta" not in config and (settings["rope_theta"], settings["type"]) != (10000, "default"):
        words = "ignores rope_parameters, and this config lacks rope_theta and rope_scaling"
        yield Deviation("rope-parameters", runtime, words)
    if settings["type"] == "longrope":
        yield from _longrope_deviations(settings, runtime)
    if settings["type"] == "yarn" and ("attention_factor" in settings or not settings.get("truncate", True)):
        yield Deviation("yarn-settings", runtime, "ignores YaRN's attention_factor and truncate")


def _longrope_deviations(settings: Config, runtime: str) -> Iterator[Deviation]:
    short, long = (
        (settings[f"{which}_factor"], longrope_gain(settings, which)) for which in ("short", "long")
    )
    if short != long:
        words = (
            f"uses LongRoPE's long factors for the first {settings['original_max_position_embeddings']:,} "
            "tokens too, where the short ones belong (--cap-context mends this)"
        )
        yield Deviation("longrope-short-factors", runtime, words)
    derived = {key: value for key, value in settings.items() if key not in ("attention_factor", "factor")}
    if not math.isclose(longrope_gain(derived, "long"), longrope_gain(settings, "long")):
        yield Deviation("longrope-gain", runtime, "ignores LongRoPE's factor and attention_factor")
