"""Helium: mlx-lm ignores RoPE scaling. It is a Llama whose RoPE pairs are neighbours."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes
from mlx_assay.transforms import Transform
from mlx_assay.transforms.retype import as_llama


def repair(config: Config) -> Transform:
    return as_llama(config, {"rope_traditional": True}, qkv_bias=bool(config["attention_bias"]))


FIXES = Fixes(repair=repair, mends=("rope-scaling",))
