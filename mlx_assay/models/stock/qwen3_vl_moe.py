"""Qwen3-VL-MoE: its experts are stored in two orders, and mlx-vlm's tower swaps two activations."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import SMALL_ERROR, Deviation
from mlx_assay.models.fixes import (
    Fixes,
    Shapes,
    Weights,
    tower_named_as_model,
)


def relayout(weights: Weights, shapes: Shapes, config: Config) -> Weights:
    """Qwen released `[experts, inputs, outputs]`. transformers saves the other order. Only shapes tell."""
    for name in list(weights):
        if name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
            experts, hidden, inner = next(shapes[key] for key in shapes if ".switch_mlp.down_proj." in key)
            saved = (2 * inner, hidden) if name.endswith(".gate_up_proj") else (hidden, inner)
            if weights[name].shape == (experts, *saved):
                weights[name] = weights[name].swapaxes(1, 2)
    return weights


def deviations(config: Config) -> Iterator[Deviation]:
    words = "swaps GELU's exact and tanh forms in the tower"
    yield Deviation("gelu-form", "mlx-vlm", words, tolerance=SMALL_ERROR)


FIXES = Fixes(
    spell_for_vlm=tower_named_as_model, relayout=relayout, deviations=deviations, without_images="qwen3_moe"
)
