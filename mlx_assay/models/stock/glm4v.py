"""GLM-4V: mlx-vlm needs the stop ids at the top level, and knows the tower by the model's own type."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes, tower_named_as_model, unless_given


def spelled(config: Config) -> Config:
    stops = config["text_config"].get("eos_token_id")
    return tower_named_as_model(config) | unless_given(config, eos_token_id=[] if stops is None else stops)


FIXES = Fixes(spell_for_vlm=spelled)
