"""EXAONE 4: mlx-lm takes the windows as a string of L (local) and G (global)."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import (
    Fixes,
    entries_equal,
)


def spell(config: Config) -> Config:
    sliding, pattern = (
        entries_equal(config, "layer_types", "sliding_attention"),
        config["sliding_window_pattern"],
    )
    if not config.get("sliding_window") or (sliding and not any(sliding)):
        return {"sliding_window_pattern": None}
    if isinstance(pattern, str):
        return {}
    return {
        "sliding_window_pattern": "".join("GL"[is_local] for is_local in sliding) or "L" * (pattern - 1) + "G"
    }


FIXES = Fixes(spell=spell)
