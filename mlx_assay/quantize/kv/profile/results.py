"""`kv-profile.json`: what a model's cache loses at each width, and the setting that was chosen."""

from pathlib import Path
from typing import Any

import pydantic
from pydantic import BaseModel

from mlx_assay.checkpoint.text import check_format, read_json
from mlx_assay.disk import user_path
from mlx_assay.errors import InputError
from mlx_assay.quantize.kv.setting import FORMAT, PROFILE, Setting
from mlx_assay.units import format_bytes

_STOCK_GROUP = 64


class WidthLoss(BaseModel):
    bits: int
    bytes: int
    kl: float
    by_context: list[float]
    keys: float
    """With the values in floats, on the probes."""
    values: float
    stock_kl: float | None
    """In mlx-lm's own quantized cache, or None if that cannot run this model."""


class LayerLoss(BaseModel):
    """On the probes, with this layer's keys or values at 3 bits and all else in floats."""

    layer: int
    keys: float
    values: float


class Profile(BaseModel):
    """A KL is the mean over the later half of the text, in nats a token, from the same model on floats."""

    format: int = FORMAT
    setting: dict[str, Any]
    kl: float
    by_context: list[float]
    context: int
    """The tokens that every size is for."""
    bytes: int
    float_bytes: int
    max_kl: float
    """The budget or, under a budget of bytes, only what counts as safe in mlx-lm."""
    max_bytes: int | None
    stock_bits: int | None
    """The narrowest `--kv-bits` that keeps mlx-lm within `max_kl`, as all wider ones do."""
    stock_group_size: int
    tokens: int
    text_sha256: str
    contexts: list[int]
    """Where each figure of a `by_context` ends."""
    widths: list[WidthLoss]
    layers: list[LayerLoss]

    def summary(self) -> list[str]:
        setting = Setting.parse(self.setting)
        if self.stock_bits:
            group = (
                "" if self.stock_group_size == _STOCK_GROUP else f" --kv-group-size {self.stock_group_size}"
            )
            stock = (
                f"In stock mlx-lm, --kv-bits {self.stock_bits}{group} keeps the KL within {self.max_kl:g}."
            )
        elif any(width.stock_kl is not None for width in self.widths):
            stock = f"In stock mlx-lm, no --kv-bits keeps the KL within {self.max_kl:g}."
        else:
            stock = "Stock mlx-lm cannot quantize this model's cache."
        return [
            f"The KV cache has {setting}, and the newest {setting.recent} tokens in floats. "
            f"Its KL is {self.kl:.5f}, measured up to {self.tokens:,} tokens.",
            f"A context of {self.context:,} tokens takes {format_bytes(self.bytes)}, "
            f"against {format_bytes(self.float_bytes)} in floats.",
            stock,
        ]


def read_profile(folder: str | Path) -> Profile | None:
    """None if the folder has none, or only a setting that someone wrote."""
    path = user_path(folder) / PROFILE
    content = read_json(path) if path.is_file() else {}
    check_format(content.get("format"), FORMAT, path)
    if not content.keys() - {"format", "setting"}:
        return None
    try:
        return Profile.model_validate(content)
    except pydantic.ValidationError:
        raise InputError(f"{path} is damaged. Run `mlx-assay kv profile` again.") from None
