"""The card's plot: where a folder departs from PyTorch."""

import io

from mlx_assay.verify.report.schema import Report

_COLOUR = "#2f6fb0"


def parity_plot(report: Report) -> bytes | None:
    """A PNG of the error by layer and the KL by kind of text. The same report gives the same bytes."""
    from matplotlib.figure import Figure

    errors = [
        (layer.layer, 100 * layer.accumulated) for layer in report.layers if layer.accumulated is not None
    ]
    kinds = report.loss.by_kind if report.loss else []
    if not errors and not kinds:
        return None
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    panels = list(figure.subplots(1, bool(errors) + bool(kinds), squeeze=False)[0])
    if errors:
        panels[0].plot(*zip(*errors, strict=True), color=_COLOUR, marker=".")
        panels[0].set(xlabel="Layer", ylabel="Error of the output (%)", ylim=(0, None))
        panels[0].locator_params("x", integer=True)
    if kinds:
        panels[-1].barh(range(len(kinds)), [kind.kl for kind in kinds], color=_COLOUR)
        panels[-1].set_yticks(range(len(kinds)), [kind.name for kind in kinds], parse_math=False)
        panels[-1].set(xlabel="KL from PyTorch (nats a token)")
        panels[-1].invert_yaxis()
        panels[-1].locator_params("x", nbins=5)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=150, metadata={"Software": None})
    return png.getvalue()
