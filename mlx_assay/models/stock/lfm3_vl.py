"""LFM3-VL: its decoder is spelled as LFM3 is."""

from mlx_assay.models.fixes import Fixes
from mlx_assay.models.stock import lfm3

FIXES = Fixes(spell_for_vlm=lambda config: config | {"text_config": lfm3.spelled(config["text_config"])})
