"""The verdict in one or two sentences, with what to try."""

from mlx_assay.verify.report import Report


def conclude(report: Report) -> Report:
    limit, loss = report.settings.max_kl, report.loss
    if fault := report.first_divergence:
        places = [] if fault.layer is None else [f"layer {fault.layer}"]
        places += [] if fault.module in fault.cause else [fault.module]
        where = f": it first departs in {', '.join(places)}" if places else ""
        report.verdict = f"This is not the source's model{where}. {fault.cause}"
    elif loss and not loss.passed:
        where, kl = ("", loss.kl) if loss.kl > limit else (" on the image", loss.by_kind[-1].kl)
        advice = (
            "--dtype float32"
            if report.rounding
            else "more bits, a smaller --group-size or --method calibrated"
        )
        report.verdict = (
            f"The conversion is right, but quantization loses too much: the KL{where} is {kl:.3g}, "
            f"and the limit {limit:g}. Try {advice}, or accept the loss with a higher --max-kl."
        )
    elif report.kv and not report.kv.kl <= limit:
        report.verdict = (
            f"The model is right, but a {report.kv.bits}-bit cache loses too much: "
            f"its KL is {report.kv.kl:.3g}, and the limit {limit:g}. Try a higher --kv-bits."
        )
    else:
        report.passed = True
        within = f", and its KL of {loss.kl:.3g} is within the limit of {limit:g}" if loss else ""
        report.verdict = f"It computes the source's function{within}."
    return report
