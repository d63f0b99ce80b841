"""GLM: mlx-lm rotates the whole of each head. Its Llama can leave the slowest pairs still."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes, scaling_kind
from mlx_assay.transforms import Transform
from mlx_assay.transforms.moves import Separate
from mlx_assay.transforms.retype import as_llama


def repair(config: Config) -> Transform | None:
    share, width = config.get("partial_rotary_factor") or 1, config["intermediate_size"]
    rope: Config = {"rope_traditional": True}
    if share != 1:
        rotated = int(config["head_dim"] * share)
        if scaling_kind(config) != "default" or rotated % 2 or not rotated:
            return None
        # Proportional RoPE spreads its exponents over the whole head, which a larger base undoes.
        kind = dict.fromkeys(("type", "rope_type"), "proportional")
        theta = float(config["rope_theta"]) ** (config["head_dim"] / rotated)
        rope |= {"rope_theta": theta, "rope_scaling": kind | {"partial_rotary_factor": share}}
    mlp = Separate("gate_up_proj", ("gate_proj", "up_proj"), (width, width))
    return as_llama(config, rope, mlp, qkv_bias=bool(config["attention_bias"]))


def spell(config: Config) -> Config:
    """transformers' default is in its code, and so is not among the plain ones."""
    return {"partial_rotary_factor": config.get("partial_rotary_factor", 0.5)}


FIXES = Fixes(spell=spell, repair=repair, mends=("partial-rotary", "rope-scaling"))
