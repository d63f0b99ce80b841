"""Gemma: mlx-lm runs the exact GELU."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import (
    Fixes,
    fixed_gelu,
)


def deviations(config: Config) -> Iterator[Deviation]:
    # transformers runs the tanh form even where the config says "gelu".
    return fixed_gelu({"hidden_act": "gelu_pytorch_tanh"}, "exact")


FIXES = Fixes(deviations=deviations, overrides=("activation",))
