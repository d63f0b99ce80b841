"""The picture that a vision model is checked on when none is given."""

import numpy as np
from PIL import Image, ImageDraw


def default_picture() -> Image.Image:
    """A red circle, a blue square and a green triangle on a faint gradient.

    It is wide, so that a model that cuts tiles gets several in a row, which shows a wrong order, and yet few
    in all. The gradient makes every patch differ.
    """
    width, height = 896, 224
    across, down = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height))
    ground = 255 - 30 * np.stack([across, down, 1 - across], axis=-1)
    picture = Image.fromarray(ground.astype(np.uint8))
    draw = ImageDraw.Draw(picture)
    draw.ellipse((70, 32, 230, 192), fill=(220, 30, 30))
    draw.rectangle((378, 42, 518, 182), fill=(30, 60, 210))
    draw.polygon([(746, 30), (656, 192), (836, 192)], fill=(30, 160, 60))
    return picture
