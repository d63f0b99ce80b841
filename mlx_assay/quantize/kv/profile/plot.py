"""A KV profile as one picture."""

from pathlib import Path

from matplotlib.figure import Figure

from mlx_assay.quantize.kv.profile.results import Profile
from mlx_assay.quantize.kv.profile.search import PROBE_BITS, SIDES
from mlx_assay.quantize.kv.setting import Setting

_COLOURS = {"keys": "#0072b2", "values": "#e69f00"}
# Smaller figures are rounding, and a log axis cannot show zero.
_FLOOR = 1e-7


def plot(profile: Profile, path: Path) -> None:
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
    for rank, width in enumerate(profile.widths):
        shade = str(0.2 + 0.11 * rank)
        line("context", profile.contexts, list(width.by_context), label=f"{width.bits} bits", color=shade)
    line(
        "context", profile.contexts, list(profile.by_context), label="chosen", color="#009e73", linewidth=2.5
    )

    axes["width"].set(title="By width", xlabel="bits", ylabel="KL, nats a token", xticks=bits)
    axes["context"].set(title="Over the context", xlabel="tokens", ylabel="KL, nats a token")
    axes["layer"].set(title=f"One layer at {PROBE_BITS} bits", xlabel="layer", ylabel="KL, nats a token")
    axes["chosen"].set(title="The chosen setting", xlabel="layer", ylabel="bits (16 is floats)")
    for name, panel in axes.items():
        panel.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        panel.spines[["top", "right"]].set_visible(False)
        if name in ("layer", "chosen"):
            panel.locator_params(axis="x", integer=True)
    figure.savefig(path, format="png", dpi=100)
