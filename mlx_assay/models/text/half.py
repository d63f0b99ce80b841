"""The decoder of a vision-language model, as a text model of its own."""

import re
from dataclasses import replace

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.tied import TIE, base_prefix, head_name
from mlx_assay.models.config import is_tied
from mlx_assay.models.family import role_by_name
from mlx_assay.models.fixes import fixes_for
from mlx_assay.upstream.source_text import transformers_defaults

_OF_THE_WHOLE = re.compile(r"(vision|audio|video|image|img)_\w+|embd_layer|architectures|auto_map")
_INHERITED = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")


def is_beside_decoder(name: str) -> bool:
    """Whether a tensor belongs to a tower, or to what joins one to the decoder."""
    is_joint = re.search(r"(^|\.)(embed_(vision|audio)|image_newline)", name)
    return bool(is_joint) or role_by_name(name) in ("tower", "projector")


def text_half(checkpoint: Checkpoint) -> Checkpoint:
    """Under the names and the config that transformers gives the decoder alone."""
    decoder = checkpoint.renamed(lambda name: None if is_beside_decoder(name) else name)
    prefix, head = base_prefix(decoder.tensors) or "", head_name(decoder.tensors)

    def rename(name: str) -> str:
        if name == head:
            return "lm_head.weight"
        return (
            f"model.{name.removeprefix(prefix)}"
            if name.startswith(prefix) and not name.startswith("mtp.")
            else name
        )

    return replace(
        decoder.renamed(rename), config=_text_config(checkpoint.config) | {TIE: is_tied(checkpoint)}
    )


def _text_config(config: Config) -> Config:
    whole = str(config.get("model_type"))
    if isinstance(text := config.get("text_config"), dict):
        text = {key: config[key] for key in _INHERITED if config.get(key) is not None} | {
            key: value for key, value in text.items() if value is not None or key not in _INHERITED
        }
    else:
        text = config
    text = {key: value for key, value in text.items() if not _OF_THE_WHOLE.fullmatch(key)}
    if text.get("model_type", whole) == whole:
        text["model_type"] = f"{whole}_text" if transformers_defaults(f"{whole}_text") else whole
    if (plain := fixes_for(whole).without_images) is None:
        return text
    defaults = dict(transformers_defaults(str(text["model_type"])))
    theta = {"rope_theta": defaults.pop("default_theta", 10000.0)}
    defaults.pop("attribute_map", None)
    text = theta | {key: value for key, value in defaults.items() if value is not None} | text
    # With no image, the three positions of a token are equal, and multimodal RoPE is the plain one.
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := text.get(key), dict):
            text[key] = {
                k: "default" if v == "mrope" else v for k, v in rope.items() if not k.startswith("mrope")
            }
    return text | {"model_type": plain}
