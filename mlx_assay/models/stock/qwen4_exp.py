"""Qwen4-Exp: mlx-vlm knows its tower by the model's own type, and needs its gate's activation named."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes, tower_named_as_model, with_keys


def spelled(config: Config) -> Config:
    text = config["text_config"]
    if rope := text.get("rope_parameters"):
        config = config | {"text_config": text | {"rope_parameters": {"partial_rotary_factor": 1.0} | rope}}
    activation = text.get("hidden_act", "silu")
    return with_keys(tower_named_as_model(config), "text_config", output_gate_type=activation)


FIXES = Fixes(spell_for_vlm=spelled)
