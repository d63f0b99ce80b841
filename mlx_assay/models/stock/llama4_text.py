"""Llama 4's text half: mlx-lm's definition of this name is dense."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import (
    Fixes,
)


def refusal(config: Config) -> str | None:
    if config.get("num_local_experts"):
        return "mlx-lm's llama4_text has no experts. Convert the whole llama4 model instead."
    return None


FIXES = Fixes(refusal=refusal)
