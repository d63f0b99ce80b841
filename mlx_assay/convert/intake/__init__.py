"""Take a checkpoint as its trainer left it, and make it the model that its config describes.

The conversion and the PyTorch reference both read the result. No weight is read.
"""

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.convert.intake.config import with_config_mended
from mlx_assay.convert.intake.kinds import refuse_other_kinds
from mlx_assay.convert.intake.model_type import require_family, with_model_type
from mlx_assay.convert.intake.names import Fits, unwrapped, with_base_prefix
from mlx_assay.convert.intake.towers import with_towers_settled


def taken_in(checkpoint: Checkpoint, model_type: str | None, fits: Fits) -> Checkpoint:
    """`checkpoint` holds floats. `model_type` is the option of that name."""
    refuse_other_kinds(checkpoint)
    checkpoint = with_model_type(unwrapped(checkpoint), model_type)
    checkpoint = with_towers_settled(with_config_mended(checkpoint), fits)
    require_family(checkpoint, fits)
    return with_base_prefix(checkpoint, fits)
