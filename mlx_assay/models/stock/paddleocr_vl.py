"""PaddleOCR-VL: mlx-vlm reads its config as it reads Qwen2-VL's."""

from mlx_assay.models.fixes import Fixes
from mlx_assay.models.stock import qwen2_vl

FIXES = Fixes(spell_for_vlm=qwen2_vl.FIXES.spell_for_vlm, needs_image_file=True)
