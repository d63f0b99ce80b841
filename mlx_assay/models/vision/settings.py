"""Write out the image settings that a source leaves to transformers' defaults, which are not mlx-vlm's."""

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.models.vision.stock import sees

_IMAGES, _PROCESSOR, _PART = "preprocessor_config.json", "processor_config.json", "image_processor"
_KEYS = ("image_mean", "image_std")


def completed_settings(checkpoint: Checkpoint) -> dict[str, Config]:
    """The new content of each processor file that lacks such a key. A release's files have them all."""
    if not sees(checkpoint.config):
        return {}
    images, whole = checkpoint.json(_IMAGES), checkpoint.json(_PROCESSOR)
    completed = {_IMAGES: images | added} if (added := _lacking(images)) else {}
    if isinstance(part := whole.get(_PART), dict) and (added := _lacking(part)):
        completed[_PROCESSOR] = whole | {_PART: part | added}
    return completed


def _lacking(settings: Config) -> Config:
    keys = [key for key in _KEYS if key not in settings]
    if not keys or not isinstance(name := settings.get("image_processor_type"), str):
        return {}
    import transformers

    # This class needs no torchvision.
    stock = getattr(transformers, name.removesuffix("Fast").removesuffix("Pil") + "Pil", None)
    if not settings.get("do_normalize", getattr(stock, "do_normalize", False)):
        return {}
    return {key: value for key in keys if (value := getattr(stock, key, None)) is not None}
