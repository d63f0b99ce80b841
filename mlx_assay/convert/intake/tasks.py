"""Take in an embedding model, a reranker or Whisper, and refuse their kin that no stock runtime has."""

import re

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.formats.sentence import (
    ENCODERS,
    FAMILIES,
    MODULES,
    POOLING,
    TASK,
    SentenceSteps,
    task_in,
    with_task,
)
from mlx_assay.checkpoint.tied import head_name
from mlx_assay.errors import InputError
from mlx_assay.models.retrieval.family import has_other_dense
from mlx_assay.models.speech.family import with_alignment_heads
from mlx_assay.models.speech.whisper import SIZES
from mlx_assay.tasks.task import task_named


def is_other_task(checkpoint: Checkpoint) -> bool:
    """A language model that was also saved as an embedding model of no such family still writes text."""
    model_type, task = checkpoint.config.get("model_type"), task_in(checkpoint)
    if task is None:
        return model_type == "whisper"
    return model_type in FAMILIES[task] or "ForCausalLM" not in str(checkpoint.config.get("architectures"))


def as_its_task(checkpoint: Checkpoint) -> Checkpoint:
    model_type, task = checkpoint.config.get("model_type"), task_in(checkpoint)
    if task is None:
        return _as_whisper(checkpoint)
    if model_type not in FAMILIES[task]:
        raise InputError(
            f"This is {task_named(task).kind} of the family {str(model_type)[:80]}. "
            f"Only these families convert as one: {', '.join(FAMILIES[task])}."
        )
    checkpoint = with_task(checkpoint)
    if checkpoint.config[TASK] == "reranking":
        return checkpoint
    if SentenceSteps.of(checkpoint.config).pooling_path is None:
        if MODULES in checkpoint.source.files:
            raise InputError(f"{MODULES} lists a pooling file, which the source lacks. Download {POOLING}.")
        checkpoint = checkpoint.noting(
            f"The source has no {POOLING}, so it pools by the mean, as in sentence-transformers."
        )
    head = head_name(checkpoint.tensors)
    return checkpoint.renamed(lambda name: None if name == head else name)


def _as_whisper(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.config
    if not any("decoder." in name for name in checkpoint.tensors):
        raise InputError("This is Whisper's encoder alone, which transcribes nothing. Give the whole model.")
    keys = SIZES.values() if "d_model" in config or "encoder_layers" in config else SIZES
    if wrong := [key for key in keys if type(config.get(key, None if keys is SIZES else 1)) is not int]:
        raise InputError(f"In config.json, {wrong[0]} must be a whole number. Mend it or download it again.")
    return with_alignment_heads(checkpoint)


def refuse_unrunnable(config: Config) -> None:
    """Widths in a plan's config that the task's stock runtime cannot load."""
    usual = config.get("quantization") or {}
    widths = {"": usual} | {module: width for module, width in usual.items() if isinstance(width, dict)}
    if config["model_type"] == "whisper" and any(
        each.get("mode", "affine") != "affine" for each in widths.values()
    ):
        raise InputError("mlx-audio runs Whisper only in affine mode. Give --bits, and no other mode.")
    if usual and TASK in config and has_other_dense(config):
        steps = range(len(SentenceSteps.of(config).dense))
        if any(usual.get(f"dense.{number}") is not False for number in steps):
            raise InputError(
                "mlx-vlm runs this model's Dense modules only as floats. Add --rule 'dense.?=float'."
            )


def refuse_bare_encoder(checkpoint: Checkpoint) -> None:
    """A classifier has been refused already, as what it is."""
    named = re.search(
        r"\w+(ForMaskedLM|ForPreTraining|LMHeadModel)", str(checkpoint.config.get("architectures"))
    )
    is_masked = named is not None and named[1] == "ForMaskedLM"
    is_known = checkpoint.config.get("model_type") in ENCODERS
    if named and (is_masked or is_known):
        way_out = " To embed with it all the same, save it with sentence-transformers first." * is_known
        raise InputError(
            f"This is a masked language model ({named[0][:80]}), which was not trained to embed or to rank."
            + way_out
        )
