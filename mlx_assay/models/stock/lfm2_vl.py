"""LFM2-VL: mlx-vlm needs a key that transformers has dropped, as for LFM2."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes, with_keys


def spelled(config: Config) -> Config:
    return with_keys(config, "text_config", block_dim=config["text_config"]["hidden_size"])


FIXES = Fixes(spell_for_vlm=spelled)
