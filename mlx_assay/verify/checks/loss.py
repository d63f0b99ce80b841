"""Does the folder, as the stock runtime runs it, lose no more than --max-kl?"""

import math
import shlex
from collections.abc import Iterator

from mlx_assay.metrics import mean_kl, token_errors
from mlx_assay.reference.cache import Arrays
from mlx_assay.verify.context import Context
from mlx_assay.verify.diagnose.advice import advise
from mlx_assay.verify.diagnose.dtypes import as_advice, first_overflow, passing_dtypes
from mlx_assay.verify.finding import Finding, Status, failed
from mlx_assay.verify.harness.streamed import Outputs
from mlx_assay.verify.report.schema import GRADES, Loss
from mlx_assay.verify.verdict import LOSS

# Two vectors with this relative error have a cosine of 0.99.
_NOTABLE_ERROR = 0.14
_NOTABLE_KL = 0.05


def check(context: Context) -> Iterator[Finding]:
    measured = context.measurements
    for probe, outputs in measured.outputs.items():
        if "logits" not in outputs and not measured.is_exact:
            yield _embeddings(outputs, context.reference.outputs[probe])
    added = _added_by_dtype(context)
    if added is not None:
        cause = f"Running in {context.dtype.name} adds a KL of {added:.2g} to running in float32."
        status: Status = "warning" if added > _NOTABLE_KL else "passed"
        yield Finding(status, f"{context.dtype.name} activations", cause, figure=added)
    _advise(context, added)
    if context.stock and context.stock.scores and not context.as_run:
        yield _not_finite(context)
    elif losses := [loss for loss in (context.as_run, context.loss) if loss]:
        loss = next((loss for loss in losses if not loss.passed), losses[0])
        passed = Finding("passed", "loss", f"The KL is {loss.kl:.3g}.", LOSS, loss.kl, context.max_kl)
        yield passed if loss.passed else _too_much(context, loss, added or 0)
    elif measured.scores:
        yield failed("lm_head", "nan", "The logits hold NaN or infinity on part of the text.")


def _added_by_dtype(context: Context) -> float | None:
    """The KL between the stock runtime's runs of the first probe in float32 and in the folder's dtype."""
    stock = context.stock
    if not stock or stock.narrow is None or not context.as_run or context.dtype.name == "float32":
        return None
    return mean_kl(stock.wide[context.probes.first], stock.narrow)


def _advise(context: Context, added: float | None) -> None:
    """For a quantized folder that is fair or worse."""
    kl = context.as_run.kl if context.as_run else math.inf
    if context.takes_advice and kl > GRADES["good"]:
        is_finite = context.as_run or context.dtype.name == "float32"
        context.loss_shares, context.advice = advise(context, (added or 0) if is_finite else math.inf)


def _best_advice(context: Context) -> str:
    """The cause and the first command that would pass, or nothing."""
    best = next((each for each in context.advice if each.kl <= context.max_kl), None)
    if not (best and context.loss_shares):
        return ""
    most = context.loss_shares[0]
    cause = f"{most.share:.0%} of it comes from {most.name}. " if context.as_run else ""
    return f"{cause}Convert with `{shlex.join(best.flags)}` ({best.words})."


def _too_much(context: Context, loss: Loss, added: float) -> Finding:
    limit, dtype = context.max_kl, context.dtype.name
    where, kl = ("", loss.kl) if loss.kl > limit else (" on the image", loss.by_kind[-1].kl)
    blames_dtype = dtype != "float32" and (not context.is_quantized or added > (kl - limit) / 4)
    if best := _best_advice(context):
        what, advice = f"quantization in {dtype}" if blames_dtype else "quantization", f"{best} Or accept"
    elif blames_dtype and context.stock_is_faithful and (tested := _tested_dtypes(context)):
        what, advice = dtype, f"{tested} Or accept"
    elif context.is_quantized:
        what, advice = (
            "quantization",
            "Try more bits, a smaller --group-size or --effort low, or accept",
        )
    elif context.stock is None:
        # The `function` check has just run the source's weights in float32.
        what, advice = dtype, "Use --dtype float32, which passes, or accept"
    else:
        what, advice = f"{context.stock.runtime} in {dtype}", "Accept"
    return Finding("failed", "loss", past_limit(what, f"KL{where}", kl, limit, advice), LOSS, kl, limit)


def past_limit(culprit: str, measure: str, loss: float, limit: float, advice: str) -> str:
    """Why a right conversion fails. `advice` ends in "accept", which leads to the last way out."""
    return (
        f"The conversion is right, but {culprit} loses too much: the {measure} is {loss:.3g}, "
        f"and the limit {limit:g}. {advice} the loss with a higher --max-kl."
    )


def _not_finite(context: Context) -> Finding:
    dtype, module = context.dtype.name, first_overflow(context)
    advice = _best_advice(context) or _tested_dtypes(context) or "No other dtype passes."
    if dtype == "float16":
        return failed(module or "model", "overflow", f"A float16 overflow: activations pass 65,504. {advice}")
    return failed(module or "lm_head", "nan", f"The logits hold NaN or infinity in {dtype}. {advice}")


def _tested_dtypes(context: Context) -> str:
    """A sentence that names the best dtype that passes, or nothing. The report's advice gets them all."""
    passing = passing_dtypes(context)
    context.advice = as_advice(context, passing) or context.advice
    return next(
        (f"Use --dtype {new}, which passes with a KL of {kl:.2g}." for new, kl in passing.items()), ""
    )


def _embeddings(outputs: Outputs, wanted: Arrays) -> Finding:
    """An encoder has no distribution over tokens, so its loss is the relative error of its vectors."""
    vectors = [name for name in outputs if not name.startswith("logits")]
    errors = {name: float(token_errors(outputs[name], wanted[name]).mean()) for name in vectors}
    listed = " and ".join(f"{name} by {error:.1%}" for name, error in errors.items())
    if (worst := max(errors.values())) > _NOTABLE_ERROR:
        return Finding("warning", "embeddings", f"Rounding moves {listed}. Try more bits.", figure=worst)
    return Finding("passed", "embeddings", f"Rounding moves {listed}.", figure=worst)
