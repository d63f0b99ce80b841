"""Configs of our decoders: what stock runtimes need spelled out, and what they still get wrong."""

import math

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.config import CONTEXT_LIMIT
from mlx_assay.errors import InputError
from mlx_assay.models.config import portable_config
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


def stock_differences(config: Config, runtime: str = "mlx-lm", *, reads_window: bool = False) -> list[str]:
    settings, found = rope_settings(config), []
    window = config.get("sliding_window")
    context = config.get(CONTEXT_LIMIT) or config.get("max_position_embeddings") or math.inf
    if window and window < context and not reads_window:
        found.append(f"ignores this model's sliding window past {window:,} tokens")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        found.append(f"runs SiLU in place of this model's {activation}")
    if "rope_theta" not in config and (settings["rope_theta"], settings["type"]) != (10000, "default"):
        found.append("ignores rope_parameters, and this config lacks rope_theta and rope_scaling")
    if settings["type"] == "longrope":
        found += _longrope_differences(settings)
    if settings["type"] == "yarn" and ("attention_factor" in settings or not settings.get("truncate", True)):
        found.append("ignores YaRN's attention_factor and truncate")
    return [f"{runtime} {difference}" for difference in found]


def _longrope_differences(settings: Config) -> list[str]:
    found = []
    short, long = (
        (settings[f"{which}_factor"], longrope_gain(settings, which)) for which in ("short", "long")
    )
    if short != long:
        found.append(
            f"uses LongRoPE's long factors for the first {settings['original_max_position_embeddings']:,} "
            "tokens too, where the short ones belong (--cap-context mends this)"
        )
    derived = {key: value for key, value in settings.items() if key not in ("attention_factor", "factor")}
    if not math.isclose(longrope_gain(derived, "long"), longrope_gain(settings, "long")):
        found.append("ignores LongRoPE's factor and attention_factor")
    return found
