"""BitNet: mlx-lm runs only the packed release."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import (
    Fixes,
)


def refusal(config: Config) -> str | None:
    if not config.get("quantization_config"):
        return "mlx-lm's bitnet takes packed ternary weights only. Convert the packed release."
    return None


FIXES = Fixes(refusal=refusal)
