"""The code with which a stock runtime runs an embedding model, a reranker or Whisper.

The card shows it, and `verify` runs the very same lines. Each value from a folder goes in as a literal.
"""

from typing import Any

import jinja2

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.formats.sentence import ENCODERS, POOLING, SentenceSteps
from mlx_assay.models.registry import family_for
from mlx_assay.models.retrieval import decoders
from mlx_assay.models.retrieval.modernbert import activation_names

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    finalize=lambda value: value if isinstance(value, _Code) else _literal(value),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_FUNCTIONS = ("gelu", "gelu_approx", "relu", "silu", "tanh", "sigmoid")


class _Code(str):
    """Text of our own, which needs no quotes."""


def _literal(value: Any) -> str:
    text = ascii(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value else text


def snippet(folder: Checkpoint, location: str, *, with_example: bool) -> str:
    """`folder` has been through `with_task`. `location` is its path or its Hub id."""
    config, task = folder.config, family_for(folder.config).task
    values: dict[str, Any] = {"location": location, "example": with_example}
    if task == "speech":
        dtypes = {tensor.dtype.name for tensor in folder.tensors.values() if tensor.is_float}
        is_widened = dtypes == {"float32"} and not any(name.startswith("model.") for name in folder.tensors)
        values["float32_files"] = sorted(set(folder.shard_of.values())) if is_widened else []
    else:
        steps, model_type = SentenceSteps.of(config), config["model_type"]
        is_stock = decoders.has_gemmas_dense(config)
        values |= {
            "steps": steps,
            "family": model_type,
            "is_encoder": model_type in ENCODERS,
            "nn": {name: _Code(f"nn.{name}") for name in _FUNCTIONS},
            "activations": activation_names(config) if model_type == "modernbert" else None,
            "has_pooling_file": POOLING in folder.source.files,
            "has_stock_dense": is_stock,
            "dense": [] if is_stock else [_stored_dense(folder, steps, n) for n in range(len(steps.dense))],
            "is_causal": decoders.is_causal(config),
            "reach": decoders.window_reach(config),
            "qwen": decoders.QWEN_PROMPT,
        }
    return _TEMPLATES.get_template(f"{task}.py.jinja").render(values).strip() + "\n"


def _stored_dense(folder: Checkpoint, steps: SentenceSteps, number: int) -> tuple[Any, str, str]:
    """A Dense module, with the file that holds it and its name there."""
    step = steps.dense[number]
    if (own := f"dense.{number}.weight") in folder.shard_of:
        return step, folder.shard_of[own], f"dense.{number}"
    return step, f"{step.path}/model.safetensors", "linear"
