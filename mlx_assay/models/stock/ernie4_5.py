"""ERNIE 4.5: mlx-lm ignores RoPE scaling. It is a Llama whose RoPE pairs are neighbours."""

from mlx_assay.checkpoint import Config
from mlx_assay.models.fixes import Fixes
from mlx_assay.transforms import Transform
from mlx_assay.transforms.retype import as_llama


def repair(config: Config) -> Transform:
    biases = dict.fromkeys(("attention_bias", "mlp_bias"), bool(config["use_bias"]))
    return as_llama(config, biases | {"rope_traditional": True})


FIXES = Fixes(repair=repair, mends=("rope-scaling",))
