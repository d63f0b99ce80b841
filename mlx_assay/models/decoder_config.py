"""Configs of our decoders: the defaults to write for stock runtimes, and what those still get wrong."""

import math
from collections.abc import Iterator

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.config import CONTEXT_LIMIT, context_length
from mlx_assay.models.config import portable_config
from mlx_assay.models.family import Deviation
from mlx_assay.models.rope import longrope_gain, rope_settings, yarn_gain, yarn_mscale
from mlx_assay.transforms import Transform
from mlx_assay.transforms.retype import OTHER_YARN

LONGROPE_SETS = "longrope-short-factors"
"""The id of the deviation that `--context` settles."""
_ORIGINAL = "original_max_position_embeddings"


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


def decoder_deviations(
    config: Config, runtime: str = "mlx-lm", *, reads_window: bool = False
) -> Iterator[Deviation]:
    """What the stock definitions of our decoders get wrong. `reads_window` if this one applies the window."""
    settings, window = rope_settings(config), config.get("sliding_window")
    if window and window < context_length(config) and not reads_window:
        yield Deviation("sliding-window", runtime, "ignores this model's sliding window", from_tokens=window)
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        yield Deviation("activation", runtime, f"runs SiLU in place of this model's {activation}")
    if "rope_theta" not in config and (settings["rope_theta"], settings["type"]) != (10000, "default"):
        words = "ignores rope_parameters, and this config lacks rope_theta and rope_scaling"
        yield Deviation("rope-parameters", runtime, words)
    if settings["type"] == "longrope":
        yield from longrope_sets(config, runtime)
        derived = {key: value for key, value in settings.items() if key not in ("attention_factor", "factor")}
        if not math.isclose(longrope_gain(derived, "long"), longrope_gain(settings, "long")):
            yield Deviation("longrope-gain", runtime, "ignores LongRoPE's factor and attention_factor")
    if settings["type"] == "yarn" and config.get("rope_scaling"):
        yield from yarn_deviations(config, config["rope_scaling"], runtime)


def longrope_sets(config: Config, runtime: str = "mlx-lm") -> Iterator[Deviation]:
    """For a runtime that holds only LongRoPE's long set."""
    settings = rope_settings(config)
    short, long = (
        (settings.get(f"{which}_factor"), longrope_gain(settings, which)) for which in ("short", "long")
    )
    if short == long:
        return
    original = settings[_ORIGINAL]
    chosen = CONTEXT_LIMIT in config and context_length(config) > original
    words = f"uses LongRoPE's long factors for the first {original:,} tokens too, where the short ones belong"
    if not chosen:
        words += f" (--cap-context takes the short set, and --context {context_length(config)} the long one)"
    yield Deviation(LONGROPE_SETS, runtime, words, chosen=chosen)


def yarn_deviations(config: Config, scaling: Config, runtime: str = "mlx-lm") -> Iterator[Deviation]:
    """mlx-lm derives YaRN's gain from two mscales alone, and has its own default for the original length."""
    settings = rope_settings(config | {"rope_scaling": scaling})
    factor = settings.get("factor") or 1
    if factor <= 1:
        return
    if not settings.get("truncate", True):
        yield Deviation("yarn-truncate", runtime, "rounds the ends of YaRN's ramp, and this model does not")
    needed: Config = {}
    wanted = yarn_gain(settings, factor)
    ratio = wanted * yarn_mscale(factor, scaling.get("mscale_all_dim") or 0)
    if not math.isclose(ratio, yarn_mscale(factor, settings.get("mscale", 1)), rel_tol=1e-6):
        needed |= {"attention_factor": wanted, "mscale": (ratio - 1) / (yarn_mscale(factor, 1) - 1)}
    if settings[_ORIGINAL] not in (None, scaling.get(_ORIGINAL, 4096)):
        needed[_ORIGINAL] = settings[_ORIGINAL]
    if needed:
        keys = [key for key in ("rope_scaling", "rope_parameters") if config.get(key)]
        words = f"The folder's YaRN settings gain {' and '.join(needed)}."
        repair = Transform("yarn-settings", words, {key: _in_yarn(config[key], needed) for key in keys})
        yield Deviation("yarn-settings", runtime, "derives YaRN's settings differently", repair=repair)


def _in_yarn(rope: Config, values: Config) -> Config:
    """Some families have settings for each kind of layer."""
    if (rope.get("rope_type") or rope.get("type")) in ("yarn", OTHER_YARN):
        return rope | values
    return {key: _in_yarn(part, values) if isinstance(part, dict) else part for key, part in rope.items()}
