"""Take a checkpoint as its trainer left it, and make it the model that its config describes.

The conversion and the PyTorch reference both read the result. No weight is read.
"""

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.convert.intake.config import with_config_mended
from mlx_assay.convert.intake.kinds import refuse_other_kinds
from mlx_assay.convert.intake.model_type import require_family, with_model_type
from mlx_assay.convert.intake.names import Fits, unwrapped, with_fitting_names
from mlx_assay.convert.intake.tasks import as_its_task, is_other_task, refuse_bare_encoder
from mlx_assay.convert.intake.towers import with_towers_settled


def taken_in(checkpoint: Checkpoint, model_type: str | None, fits: Fits) -> Checkpoint:
    """`checkpoint` holds floats. `model_type` is the option of that name."""
    if is_other_task(checkpoint):
        return as_its_task(with_config_mended(with_model_type(checkpoint, model_type)))
    refuse_other_kinds(checkpoint)
    refuse_bare_encoder(checkpoint)
    checkpoint = with_model_type(unwrapped(checkpoint), model_type)
    checkpoint = with_towers_settled(with_config_mended(checkpoint), fits)
    require_family(checkpoint, fits)
    return with_fitting_names(checkpoint, fits)
