"""Which PyTorch class defines a checkpoint: transformers' for its type, or the checkpoint's own code."""

from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

import torch
import transformers

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.quantized import without_quantization
from mlx_assay.checkpoint.tied import head_name
from mlx_assay.errors import InputError, UntrustedCode
from mlx_assay.models.config import is_tied
from mlx_assay.models.fixes import fixes_for, require_verifiable
from mlx_assay.models.layouts import is_unused
from mlx_assay.models.registry import family_for
from mlx_assay.models.repairs import unrepaired
from mlx_assay.models.text.half import is_beside_decoder, text_half
from mlx_assay.upstream.mlx_lm.definitions import TEXT_HALVES
from mlx_assay.upstream.transformers.classes import parsed_config, unlisted_causal_model
from mlx_assay.upstream.transformers.source import core_name


def as_pytorch_types_it(checkpoint: Checkpoint) -> Checkpoint:
    """A repair changes a folder's type, and mlx-lm keeps a vision model's type for its decoder alone."""
    checkpoint = unrepaired(checkpoint)
    config = checkpoint.config
    is_half = "text_config" in config or config.get("model_type") in TEXT_HALVES.values()
    if checkpoint.is_mlx and is_half and not any(map(is_beside_decoder, checkpoint.tensors)):
        return text_half(checkpoint)
    return checkpoint


def own_definition(checkpoint: Checkpoint) -> Literal["transformers", "code"] | None:
    """What defines the architecture that `--model-type` took the place of. The reference is that one."""
    if not (declared := checkpoint.declared):
        return None
    name, classes = str(declared.get("model_type")), declared.get("auto_map")
    if name in transformers.CONFIG_MAPPING and name != checkpoint.config["model_type"]:
        return "transformers"
    target = str(classes.get("AutoModelForCausalLM", "")) if isinstance(classes, dict) else ""
    # `owner/repo--module.Class` names the code of another repo.
    return "code" if "--" in target or f"{target.rpartition('.')[0]}.py" in checkpoint.source.files else None


def require_packages(config: Config) -> None:
    model_type = str(config.get("model_type"))
    if (package := fixes_for(model_type).reference_needs) and not find_spec(package):
        raise InputError(f"PyTorch's {model_type} needs {package}. Run `pip install {package}`.")


def require_reference(checkpoint: Checkpoint, *, trust_remote_code: bool) -> None:
    """Refuse, before anything is written, a config that transformers rejects or code that is not trusted."""
    checkpoint = as_pytorch_types_it(checkpoint)
    require_verifiable(checkpoint.config)
    require_packages(checkpoint.config)
    is_defined = checkpoint.config["model_type"] in transformers.CONFIG_MAPPING
    if own_definition(checkpoint) or (is_defined and not family_for(checkpoint.config).reference):
        _config(checkpoint, trust_remote_code)


def fits_transformers(checkpoint: Checkpoint) -> bool:
    """Whether the tensors have the shapes of those that transformers saves for this config."""
    from mlx_assay.upstream.transformers.loading import saved_shapes

    if (
        checkpoint.is_mlx
        or checkpoint.declared
        or checkpoint.config["model_type"] not in transformers.CONFIG_MAPPING
    ):
        return False
    try:
        with torch.device("meta"):
            model = pytorch_model(checkpoint, trust_remote_code=False)
        saved = {core_name(name): shape for name, shape in saved_shapes(model).items()}
    except Exception:  # A bad value in a config ends in any kind of error.
        return False
    held = {
        core_name(name): each.shape
        for name, each in checkpoint.tensors.items()
        if not is_unused(name, checkpoint.config)
    }
    absent = saved.keys() - held.keys()
    return held.items() <= saved.items() and (
        not absent or (is_tied(checkpoint) and absent == {head_name(absent)})
    )


def _config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """None if the checkpoint's own code defines the model."""
    # The tensors arrive as floats, however the checkpoint stores them.
    values = without_quantization(checkpoint.config)
    if own := own_definition(checkpoint):
        values |= checkpoint.declared or {}
    model_type = values.get("model_type")
    if own == "code" or model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" not in values:
            raise InputError(
                f"transformers does not define {model_type!r}, so there is nothing to compare with."
            )
        if not trust_remote_code:
            raise UntrustedCode(model_type)
        return None
    try:
        return parsed_config(values)
    # Its validators raise classes of their own.
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(f"transformers rejects config.json: {cause}. Mend that key.") from error


def pytorch_model(checkpoint: Checkpoint, trust_remote_code: bool) -> torch.nn.Module:
    """With whatever weights its class starts from."""
    # This takes seconds, which `require_reference` must not spend.
    from transformers.models.auto import modeling_auto

    config = _config(checkpoint, trust_remote_code)
    if config is None:
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder(), trust_remote_code=True)
        return transformers.AutoModelForCausalLM.from_config(
            config, trust_remote_code=True, dtype=torch.float32, attn_implementation="eager"
        )
    sees = "vision_config" in checkpoint.config
    if sees and config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        auto = transformers.AutoModelForImageTextToText
    elif config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        auto = transformers.AutoModelForCausalLM
    else:
        auto = transformers.AutoModel
    build = partial(auto.from_config, trust_remote_code=False)
    if auto is transformers.AutoModel:
        build = unlisted_causal_model(config) or build
    # SDPA needs no [heads, tokens, tokens] matrix, but it drops a soft cap without a word.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return build(
        config,
        dtype=torch.float32,
        attn_implementation="eager" if capped else None,
        experts_implementation="eager",
    )
