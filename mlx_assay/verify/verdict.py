"""The verdict in one or two sentences, with what to try."""

import math

from mlx_assay.verify.report.schema import Loss, Report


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


def contradiction(report: Report) -> str | None:
    """What a report that says it passed holds against that, if anything."""
    conversion, loss, kv, limit = report.conversion, report.loss, report.kv, report.settings.max_kl
    kls = [loss.kl, *(part.kl for part in loss.by_kind if part.name == "image")] if loss else []
    kls += [kv.kl] if kv else []
    # An image tower alone predicts nothing, and so has no loss at any width.
    needs_loss = conversion.weights != "exact" and bool(report.greedy)
    warned = {check.detail for check in report.checks if check.status == "warning"}
    found = {
        "its conversion failed": not conversion.passed or conversion.weights == "wrong",
        "it names a place where the model departs": report.first_divergence is not None,
        "one of its checks failed": any(check.status == "failed" for check in report.checks),
        "it has no error of the logits": conversion.max_abs_error is None
        or not math.isfinite(conversion.max_abs_error),
        "its loss failed": any(not part.passed for part in (report.quantization, report.rounding) if part),
        "a KL is outside its limit": not all(kl <= limit < math.inf for kl in kls),
        "it lacks the loss of its rounded weights": needs_loss and not loss,
        "its KL is not the mean of its parts": bool(loss and not _adds_up(loss)),
        "its KV cache is not the one that was asked for": report.settings.kv_bits != (kv and kv.bits),
        "it leaves out a warning of its checks": not warned <= set(report.warnings),
        "its verdict says otherwise": not report.verdict.startswith(conclude(report.model_copy()).verdict),
    }
    return next((what for what, is_so in found.items() if is_so), None)


def _adds_up(loss: Loss) -> bool:
    texts = [part for part in loss.by_kind if part.name != "image"] or loss.by_kind
    sums = (sum(tokens * kl for tokens, kl in loss.blocks), sum(part.tokens * part.kl for part in texts))
    return all(math.isclose(total, loss.tokens * loss.kl, rel_tol=1e-6, abs_tol=1e-12) for total in sums)
