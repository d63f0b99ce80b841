"""What a vision model is tested on: one picture, with a question or with CLIP's captions."""

from pathlib import Path

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.models.family import Family
from mlx_assay.tasks.probes import Probe

QUESTION = "Describe the shapes in this picture, and their colours, from left to right."
CAPTIONS = "a red circle, a blue square and a green triangle\na photo of a cat\nthree shapes\na page of text"
_SCORED_POSITIONS = 16


def image_probe(family: Family, source: Checkpoint, image: Path | None, *, predicts_tokens: bool) -> Probe:
    """A vision-language model gets the question, and CLIP the captions. The default picture is generated."""
    from mlx_assay.models.vision.images import default_picture, open_image

    assert family.image_inputs is not None
    picture = open_image(image) if image else default_picture()
    inputs = family.image_inputs(source, QUESTION if predicts_tokens else CAPTIONS, [picture])
    return Probe("image", inputs, _SCORED_POSITIONS if predicts_tokens else 0)
