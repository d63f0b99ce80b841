"""nanochat: mlx-lm has the original tensor names, and a fixed epsilon."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import SMALL_ERROR, Deviation
from mlx_assay.models.fixes import (
    Fixes,
)

_RENAMES = {
    r"^model\.embed_tokens": "transformer.wte",
    r"^model\.layers": "transformer.h",
    r"self_attn\.([qkv])_proj": r"attn.c_\1",
    r"self_attn\.o_proj": "attn.c_proj",
    r"mlp\.fc1": "mlp.c_fc",
    r"mlp\.fc2": "mlp.c_proj",
}


def deviations(config: Config) -> Iterator[Deviation]:
    if config.get("rms_norm_eps", 1e-5) != 1e-5:
        yield Deviation(
            "norm-epsilon", "mlx-lm", "ignores rms_norm_eps, and takes 1e-5", tolerance=SMALL_ERROR
        )


FIXES = Fixes(renames=_RENAMES, deviations=deviations)
