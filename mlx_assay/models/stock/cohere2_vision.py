"""Command A Vision runs on Aya Vision's definition, which names one key otherwise and scales the logits."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import Fixes, unless_given


def spelled(config: Config) -> Config:
    token = config.get("image_token_id")
    return config if token is None else config | unless_given(config, image_token_index=token)


def deviations(config: Config) -> Iterator[Deviation]:
    if config["text_config"].get("logit_scale") != 1:
        yield Deviation(
            "logit-scale", "mlx-vlm", "multiplies the logits by logit_scale, and PyTorch does not"
        )


FIXES = Fixes(spell_for_vlm=spelled, deviations=deviations)
