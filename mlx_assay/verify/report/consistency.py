"""Whether a stored report that says "passed" agrees with its own figures. `publish` asks this."""

import math

from mlx_assay.verify.finding import Finding
from mlx_assay.verify.report.schema import Loss, Report, is_within
from mlx_assay.verify.verdict import LOSS, verdict


def contradiction(report: Report) -> str | None:
    """The first thing in the report that speaks against a pass, or None."""
    conversion, loss, kv, limit = report.conversion, report.loss, report.kv, report.limit
    kls = [loss.kl, *(part.kl for part in loss.by_kind if part.name == "image")] if loss else []
    as_run, stock, asked = report.as_run, report.stock_runtimes.values(), report.settings.max_kl
    kls += [as_run.kl] if as_run else []
    gated = as_run or loss
    ours = report.runtimes.get("mlx-assay")
    # With a warning, the runtime may have LongRoPE's long set, which is a loss that the user chose.
    is_lossy = report.quantization or any(each.status == "warning" for each in stock)
    task = report.kind
    highest = asked if report.settings.has_own_limit else task.limit if is_lossy else task.float_limit
    # An image tower alone predicts nothing, and so has no loss at any width.
    needs_loss = conversion.weights != "exact" and bool(report.greedy or task.runtime)
    warned = {check.detail for check in report.checks if check.status == "warning"}
    within_limit = [Finding("passed", "loss", "", LOSS, gated.kl, limit, task.loss)] if gated else []
    found = {
        "its conversion failed": not conversion.passed or conversion.weights == "wrong",
        "it names a place where the model departs": report.first_divergence is not None,
        "one of its checks failed": any(check.status == "failed" for check in report.checks),
        "it has no error of the logits": conversion.max_abs_error is None
        or not math.isfinite(conversion.max_abs_error),
        "its loss failed": any(not part.passed for part in (report.quantization, report.rounding) if part),
        "a KL is outside its limit": not all(is_within(kl, limit) for kl in kls)
        or bool(kv and not kv.kl <= asked),
        "its limit is not the one that was asked for": not limit <= highest < math.inf,
        "no runtime that it names is right": not (
            ours and ours.is_right and all(each.is_right for each in stock)
        ),
        "it lacks the run of a stock runtime": report.task != "clip" and not (stock and as_run),
        "its grade is not that of its KL": not report.grade
        or bool(gated and report.grade != task.grade_of(gated.kl)),
        "it does not say whether its source is a copy": report.source_is_copy is None,
        "it has no task": report.task is None,
        "it lacks the loss of its rounded weights": needs_loss and not loss,
        "its KL is not the mean of its parts": bool(loss and not _adds_up(loss)),
        "its KV cache is not the one that was asked for": report.settings.kv_bits != (kv and kv.bits),
        "it leaves out a warning of its checks": not warned <= set(report.warnings),
        "its verdict says otherwise": not report.verdict.startswith(verdict(within_limit).text),
    }
    return next((what for what, is_so in found.items() if is_so), None)


def _adds_up(loss: Loss) -> bool:
    texts = [part for part in loss.by_kind if part.name != "image"] or loss.by_kind
    sums = (sum(tokens * kl for tokens, kl in loss.blocks), sum(part.tokens * part.kl for part in texts))
    return all(math.isclose(total, loss.tokens * loss.kl, rel_tol=1e-6, abs_tol=1e-12) for total in sums)
