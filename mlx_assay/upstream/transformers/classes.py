"""Build transformers' configs, models and processors where its public calls fall short.

`from_pretrained` would read every weight, and the auto classes miss a few models. Each function names the
private method that it calls or replaces.
"""

import copy
from contextlib import suppress
from typing import Any

import transformers


def parsed_config(values: dict[str, Any]) -> Any:
    """`from_dict` alone leaves `{"__float__": "Infinity"}`, which `_decode_special_floats` turns back."""
    config_class = transformers.CONFIG_MAPPING[values["model_type"]]
    return config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(values)))


def unlisted_causal_model(config: Any) -> Any:
    """`_from_config` of the config's causal model, or None. Mistral 4's is in no auto class's list."""
    model_class = getattr(transformers, type(config).__name__.replace("Config", "ForCausalLM"), None)
    return model_class and model_class._from_config


def use_stored_frequencies(rotary: Any) -> None:
    """Make Phimoe's rotary embedding use its `inv_freq` buffer, by replacing its `rope_init_fn`.

    Past LongRoPE's limit, transformers 5 puts the long factors in that buffer, as version 4 and Microsoft's
    code do. It then ignores the buffer, and computes the short factors again.
    """
    rotary.rope_init_fn = lambda _: (rotary.inv_freq, rotary.attention_scaling)


class _NoVideo(dict):
    """Stands for a video processor. MiniCPM-V's processor reads two settings of one as it is built."""

    slice_mode = downsample_mode = None


def still_image_processor(stock: Any, folder: Any) -> Any:
    """Without torchvision, a processor with no video part. That overrides the check of its parts."""
    if transformers.utils.is_torchvision_available():
        with suppress(OSError, ValueError):  # Many releases have no settings for video.
            return stock.from_pretrained(folder, trust_remote_code=False)

    def check_argument(self: Any, name: str, argument: Any) -> None:
        if name != "video_processor":
            stock.check_argument_for_proper_class(self, name, argument)

    # The name stays, since transformers chooses some tokenizers by it.
    still: Any = type(stock.__name__, (stock,), {"check_argument_for_proper_class": check_argument})
    video: dict[str, Any] = (
        {"video_processor": _NoVideo()} if "video_processor" in stock.get_attributes() else {}
    )
    return still.from_pretrained(folder, trust_remote_code=False, **video)
