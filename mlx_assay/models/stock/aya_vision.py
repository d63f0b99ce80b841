"""Aya Vision: the two libraries assume other widths for the projector."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes, unless_given


def spelled(config: Config) -> Config:
    return config | unless_given(config, alignment_intermediate_size=config["text_config"]["hidden_size"])


FIXES = Fixes(spell_for_vlm=spelled)
