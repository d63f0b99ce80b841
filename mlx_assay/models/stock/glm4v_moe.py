"""GLM-4V-MoE: as GLM-4V, and mlx-vlm needs a key for the norms that transformers never builds."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes
from mlx_assay.models.stock import glm4v


def spelled(config: Config) -> Config:
    return glm4v.spelled(config | {"text_config": {"use_qk_norm": False} | config["text_config"]})


FIXES = Fixes(spell_for_vlm=spelled, deviations=glm4v.deviations)
