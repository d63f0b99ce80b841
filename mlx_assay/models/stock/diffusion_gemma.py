"""DiffusionGemma gives logits only for a block of noise that follows its prompt."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes
from mlx_assay.models.stock import gemma4_text


def spelled(config: Config) -> Config:
    """mlx-vlm has Gemma 4's older keys for the full-attention layers."""
    text = config.get("text_config") or {}
    return config | {"text_config": text | gemma4_text.full_layers(text)}


FIXES = Fixes(
    spell_for_vlm=spelled,
    unverifiable="it denoises blocks of tokens, and the checks need each next token's logits",
)
