"""GPT-2: mlx-lm expects OpenAI's release, whose tensors have no prefix."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import (
    Fixes,
    Shapes,
    Weights,
    unless_given,
)


def relayout(weights: Weights, shapes: Shapes, config: Config) -> Weights:
    return {name.removeprefix("transformer."): weight for name, weight in weights.items()}


FIXES = Fixes(spell=lambda config: unless_given(config, n_ctx=config["n_positions"]), relayout=relayout)
