"""`kv-profile.json` and its plot: what a model's cache loses at each width, and the chosen setting."""

from pathlib import Path
from typing import Any

import pydantic
from pydantic import BaseModel

from mlx_assay.checkpoint.text import check_format, read_json
from mlx_assay.disk import user_path
from mlx_assay.errors import InputError
from mlx_assay.quantize.kv.profile.search import PROBE_BITS, SIDES
from mlx_assay.quantize.kv.setting import FORMAT, PROFILE, Setting
from mlx_assay.units import format_bytes

_STOCK_GROUP = 64

_COLOURS = {"keys": "#0072b2", "values": "#e69f00"}
# Smaller figures are rounding, and a log axis cannot show zero.
_FLOOR = 1e-7


class TextLoss(BaseModel):
    name: str
    kl: float
    by_context: list[float]


class WidthLoss(BaseModel):
    """On the probes. Format 1 measured `kl` and `stock_kl` on its whole text."""

    bits: int
    bytes: int
    kl: float
    by_context: list[float] = []
    """Only in format 1."""
    keys: float
    """With the values in floats."""
    values: float
    stock_kl: float | None
    """In mlx-lm's own quantized cache, or None if that cannot run this model."""


class LayerLoss(BaseModel):
    """On the probes, with this layer's keys or values at 3 bits and all else in floats."""

    layer: int
    keys: float
    values: float


class Profile(BaseModel):
    """A KL is the mean over the later half of a text, in nats a token, from the same model on floats."""

    format: int = FORMAT
    setting: dict[str, Any]
    kl: float
    """Of the worst text that confirmed the setting. Format 1 has the one text that it was chosen on."""
    kl_bound: float | None = None
    """With a margin for other texts, and for twice the length. Format 1 has none."""
    by_context: list[float]
    texts: list[TextLoss] = []
    """Those that confirmed it."""
    context: int
    """The tokens that every size is for."""
    bytes: int
    float_bytes: int
    max_kl: float
    """The budget or, under a budget of bytes, only what counts as safe in mlx-lm."""
    max_bytes: int | None
    stock_bits: int | None
    """The narrowest `--kv-bits` that was found to keep mlx-lm within `max_kl`."""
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
        if self.kl_bound is None:
            loss = (
                f"Its KL is {self.kl:.5f} on the {self.tokens:,} tokens that it was chosen on. That was not "
                "confirmed on other text, where it can be several times higher."
            )
        else:
            texts = f"the worst of {len(self.texts)} texts" if len(self.texts) > 1 else "a text"
            loss = (
                f"Its confirmed KL is {self.kl:.5f}, on {texts} of {self.tokens:,} tokens that it was not "
                f"chosen on. With a margin for other texts, of up to twice that length, expect at most "
                f"{self.kl_bound:.5f}."
            )
        return [
            f"The KV cache has {setting}, and the newest {setting.recent} tokens in floats. {loss}",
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
    except pydantic.ValidationError as error:
        raise InputError(f"{path} is damaged. Run `mlx-assay kv profile` again.") from error


def plot(profile: Profile, path: Path) -> None:
    """The profile as one picture. Matplotlib is slow to import, and reading a profile does not need it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 7.5), layout="constrained")
    axes = figure.subplot_mosaic([["width", "context"], ["layer", "chosen"]])
    setting, bits = Setting.parse(profile.setting), [width.bits for width in profile.widths]
    layers = [row.layer for row in profile.layers]

    def line(name: str, x: list[int], kl: list[float | None], **style: object) -> None:
        if shown := [(at, max(loss, _FLOOR)) for at, loss in zip(x, kl, strict=True) if loss is not None]:
            axes[name].semilogy(*zip(*shown, strict=True), marker=".", **style)

    line("width", bits, [width.stock_kl for width in profile.widths], label="stock mlx-lm", color="grey")
    line("width", bits, [width.kl for width in profile.widths], label="keys and values", color="black")
    for side, shift in zip(SIDES, (-0.2, 0.2), strict=True):
        style = {"label": side, "color": _COLOURS[side]}
        line("width", bits, [getattr(width, side) for width in profile.widths], **style)
        line("layer", layers, [getattr(row, side) for row in profile.layers], **style)
        chosen = [getattr(setting.of_layer(layer), side)[0] for layer in layers]
        axes["chosen"].bar([layer + shift for layer in layers], chosen, 0.4, **style)
    for text in profile.texts:
        line("context", profile.contexts, list(text.by_context), label=text.name)
    axes["context"].axhline(max(profile.kl_bound or 0, _FLOOR), label="bound", color="black", linestyle="--")

    axes["width"].set(title="By width", xlabel="bits", ylabel="KL, nats a token", xticks=bits)
    axes["context"].set(title="The setting on other texts", xlabel="tokens", ylabel="KL, nats a token")
    axes["layer"].set(title=f"One layer at {PROBE_BITS} bits", xlabel="layer", ylabel="KL, nats a token")
    axes["chosen"].set(title="The chosen setting", xlabel="layer", ylabel="bits (16 is floats)")
    for name, panel in axes.items():
        panel.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        panel.spines[["top", "right"]].set_visible(False)
        if name in ("layer", "chosen"):
            panel.locator_params(axis="x", integer=True)
    figure.savefig(path, format="png", dpi=100)
