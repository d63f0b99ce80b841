"""A config and tensors that disagree on whether the model has a tower. The tensors decide."""

import re
from dataclasses import replace

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.convert.intake.names import Fits
from mlx_assay.models.family import role_by_name
from mlx_assay.models.mapping import some_tensors
from mlx_assay.models.text.half import is_beside_decoder, text_half
from mlx_assay.models.vision.stock import sees

_TOWER = re.compile(r"vision|visual|img_|image_|patch_|(^|\.)(vit|vpm|sam_model)\.")
_AUDIO = re.compile(r"(^|\.)(audio_tower|embed_audio)\.")


def with_towers_settled(checkpoint: Checkpoint, fits: Fits) -> Checkpoint:
    config, tensors = checkpoint.config, checkpoint.tensors
    # A projector may have been left behind.
    has_tower = any(
        _TOWER.search(n) and role_by_name(n) != "projector" and not re.search("embed_vision|image_newline", n)
        for n in tensors
    )
    is_whole = (
        sees(config)
        or "img_processor" in config
        or (isinstance(config.get("text_config"), dict) and not checkpoint.is_mlx)
    )
    if is_whole and not has_tower and fits(half := text_half(checkpoint)):
        note = (
            "config.json describes a vision model, and the weights have no tower, so the folder is text-only."
        )
        return half.noting(note)
    if has_tower and not is_whole and not checkpoint.is_mlx:
        spare = sorted(filter(is_beside_decoder, tensors))
        if spare and not fits(checkpoint) and fits(half := text_half(checkpoint)):
            return half.noting(f"config.json describes a text model, so {some_tensors(spare)} is left out.")
    if has_tower and config.get("audio_config") and not any("audio_tower." in name for name in tensors):
        deaf = checkpoint.renamed(lambda name: None if _AUDIO.search(name) else name)
        deaf = replace(deaf, config=config | {"audio_config": None})
        if not fits(checkpoint) and fits(deaf):
            return deaf.noting("The weights have no audio tower, so the folder's config has none.")
    return checkpoint
