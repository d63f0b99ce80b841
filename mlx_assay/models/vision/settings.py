"""Write a source's image settings where mlx-vlm reads them, with the defaults that are not its own."""

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.models.fixes import fixes_for

_IMAGES, _PROCESSOR, _PART = "preprocessor_config.json", "processor_config.json", "image_processor"
_KEYS = ("image_mean", "image_std")


def completed_settings(checkpoint: Checkpoint) -> dict[str, Config]:
    """The content of each processor file that must change. A release's own files need nothing."""
    images, whole = checkpoint.json(_IMAGES), checkpoint.json(_PROCESSOR)
    completed = {_IMAGES: images | added} if (added := _lacking(images)) else {}
    if isinstance(part := whole.get(_PART), dict):
        if added := _lacking(part):
            completed[_PROCESSOR] = whole | {_PART: part | added}
        if not images and fixes_for(checkpoint.config["model_type"]).needs_image_file:
            completed[_IMAGES] = part | added
    return completed


def _lacking(settings: Config) -> Config:
    name = str(settings.get("image_processor_type"))
    # Later Qwen models share this class, and mlx-vlm gives it their patch size.
    wanted = (*_KEYS, "patch_size") if name.startswith("Qwen2VL") else _KEYS
    keys = [key for key in wanted if key not in settings]
    if not keys or "Processor" not in name:
        return {}
    import transformers

    # This class needs no torchvision.
    stock = getattr(transformers, name.removesuffix("Fast").removesuffix("Pil") + "Pil", None)
    if not settings.get("do_normalize", getattr(stock, "do_normalize", False)):
        keys = [key for key in keys if key not in _KEYS]
    return {key: value for key in keys if (value := getattr(stock, key, None)) is not None}
