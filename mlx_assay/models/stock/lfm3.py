"""LFM3: what transformers calls proportional RoPE is the plain kind to mlx-vlm, as in the release."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes


def spelled(config: Config) -> Config:
    rope = config.get("rope_parameters") or {}
    if (full := rope.get("full_attention") or {}).get("rope_type") != "proportional":
        return config
    return config | {"rope_parameters": rope | {"full_attention": full | {"rope_type": "default"}}}


FIXES = Fixes(spell_for_vlm=spelled)
