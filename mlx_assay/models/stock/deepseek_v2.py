"""DeepSeek-V2: mlx-lm knows no RoPE but YaRN."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import (
    Fixes,
    unless_given,
)


def spell(config: Config) -> Config:
    """The definition always takes YaRN, which a factor of 1 switches off."""
    return unless_given(config, rope_scaling={"type": "yarn", "rope_type": "yarn", "factor": 1.0})


FIXES = Fixes(spell=spell, only_scaling="yarn", splits=True)
