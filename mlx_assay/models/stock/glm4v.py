"""GLM-4V: mlx-vlm needs the stop ids at the top level, and resamples the tower's positions in another way."""

from collections.abc import Iterator

from mlx_assay.checkpoint import Config
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import Fixes, tower_named_as_model, unless_given


def spelled(config: Config) -> Config:
    stops = config["text_config"].get("eos_token_id")
    return tower_named_as_model(config) | unless_given(config, eos_token_id=[] if stops is None else stops)


def deviations(config: Config) -> Iterator[Deviation]:
    words = "resamples the tower's position embedding bilinearly, and PyTorch bicubically"
    yield Deviation("image-positions", "mlx-vlm", words)


FIXES = Fixes(spell_for_vlm=spelled, deviations=deviations)
