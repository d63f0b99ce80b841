"""Qwen4-Exp: mlx-vlm knows its tower by the model's own type, and needs its gate's activation named."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes, tower_named_as_model, with_keys


def spelled(config: Config) -> Config:
    activation = config["text_config"].get("hidden_act", "silu")
    return with_keys(tower_named_as_model(config), "text_config", output_gate_type=activation)


FIXES = Fixes(spell_for_vlm=spelled)
