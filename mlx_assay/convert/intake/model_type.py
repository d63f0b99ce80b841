"""Settle the `model_type`: the one that the user gives, the config's, or a suggestion from the tensors."""

from dataclasses import replace

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.config import with_type
from mlx_assay.convert.intake.kinds import kind_without_family
from mlx_assay.convert.intake.names import Fits, with_base_prefix
from mlx_assay.errors import InputError
from mlx_assay.models.family import UnknownFamily
from mlx_assay.models.registry import family_for
from mlx_assay.models.vision.stock import sees
from mlx_assay.upstream.mlx_lm.definitions import model_types
from mlx_assay.upstream.mlx_vlm.definitions import vision_types
from mlx_assay.upstream.source_text import transformers_defaults
from mlx_assay.upstream.transformers.source import field_types, type_of_class

# Many families have the same tensors. Of those that know a config's keys equally well, these come first.
_COMMON = (
    *("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma2", "gemma3_text", "mixtral", "qwen2_moe"),
    *("qwen3_moe", "deepseek_v3", "gpt2", "gpt_neox", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"),
)
_MOST_TRIED = 16


def with_model_type(checkpoint: Checkpoint, given: str | None) -> Checkpoint:
    config = checkpoint.config
    if given is None:
        if config.get("model_type") is None and (found := _type_of_architecture(config)):
            config = config | {"model_type": found}
            note = f"config.json has no model_type. Its architectures make it {found}."
            return replace(checkpoint, config=config, mended_config=config).noting(note)
        return checkpoint
    given = given.strip().lower()
    treated = _treated_as(checkpoint, given)
    try:
        family_for(treated.config)
    except UnknownFamily as error:
        raise InputError(
            f"--model-type cannot be {given[:80]!r}, which MLX lacks. Leave it out for a suggestion."
        ) from error
    return treated.noting(
        f"The model is treated as {given}, in place of {str(config.get('model_type'))[:80]}."
    )


def _treated_as(checkpoint: Checkpoint, model_type: str) -> Checkpoint:
    declared: Config = {
        key: checkpoint.config[key] for key in ("model_type", "auto_map") if key in checkpoint.config
    }
    return replace(checkpoint, config=with_type(checkpoint.config, model_type), declared=declared)


def require_family(checkpoint: Checkpoint, fits: Fits) -> None:
    """Refuse a model that MLX does not define. A family is suggested only if the tensors fit it."""
    try:
        family_for(checkpoint.config)
    except UnknownFamily as error:
        if kind := kind_without_family(checkpoint):
            raise InputError(kind) from error
        for model_type in _candidates(checkpoint.config):
            if fits(with_base_prefix(_treated_as(checkpoint, model_type), fits)):
                raise InputError(
                    f"{error.cause} Its tensors fit {model_type}. If it computes as that family does, "
                    f"add --model-type {model_type}."
                ) from error
        raise


def _type_of_architecture(config: Config) -> str | None:
    listed = config.get("architectures")
    return type_of_class(str(listed[0])[:80]) if isinstance(listed, list) and listed else None


def _candidates(config: Config) -> list[str]:
    """The families whose configs have the most keys in common with this one, best first."""
    keys = {"rope_parameters" if key in ("rope_theta", "rope_scaling") else key for key in config}
    types = vision_types() if sees(config) else model_types()
    known = {
        name: {*defaults, *field_types(name)} for name in types if (defaults := transformers_defaults(name))
    }
    # The sections tell vision models apart, since their own keys are few.
    sections = [str(part.get("model_type")) for part in config.values() if isinstance(part, dict)]

    def distance(name: str) -> tuple[bool, int, int, int]:
        is_named = name == named or any(section.startswith(f"{name}_") for section in sections)
        order = _COMMON.index(name) if name in _COMMON else len(_COMMON)
        return not is_named, -len(keys & known[name]), order, len(known[name] - keys)

    named = _type_of_architecture(config)
    return sorted(known, key=distance)[:_MOST_TRIED]
