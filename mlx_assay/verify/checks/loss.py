"""Does rounding the weights lose no more than --max-kl?"""

from collections.abc import Iterator

from mlx_assay.metrics import token_errors
from mlx_assay.reference.cache import Arrays
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding, failed
from mlx_assay.verify.harness.streamed import Outputs
from mlx_assay.verify.report.schema import Loss
from mlx_assay.verify.verdict import LOSS

# Two vectors with this relative error have a cosine of 0.99.
_NOTABLE_ERROR = 0.14


def check(context: Context) -> Iterator[Finding]:
    measured = context.measurements
    if measured.is_exact:
        return
    for probe, outputs in measured.outputs.items():
        if "logits" not in outputs:
            yield _embeddings(outputs, context.reference.outputs[probe])
    if context.loss:
        is_quantized = any(parameter.width for parameter in context.parameters.values())
        yield _against_limit(context.loss, context.settings.max_kl, is_quantized=is_quantized)
    elif measured.scores:
        yield failed("lm_head", "nan", "The logits hold NaN or infinity on part of the text.")


def _against_limit(loss: Loss, limit: float, *, is_quantized: bool) -> Finding:
    if loss.passed:
        return Finding("passed", "loss", f"The KL is {loss.kl:.3g}.", LOSS, loss.kl, limit)
    where, kl = ("", loss.kl) if loss.kl > limit else (" on the image", loss.by_kind[-1].kl)
    advice = "more bits, a smaller --group-size or --method calibrated" if is_quantized else "--dtype float32"
    cause = (
        f"The conversion is right, but quantization loses too much: the KL{where} is {kl:.3g}, "
        f"and the limit {limit:g}. Try {advice}, or accept the loss with a higher --max-kl."
    )
    return Finding("failed", "loss", cause, LOSS, kl, limit)


def _embeddings(outputs: Outputs, wanted: Arrays) -> Finding:
    """An encoder has no distribution over tokens, so its loss is the relative error of its vectors."""
    vectors = [name for name in outputs if not name.startswith("logits")]
    errors = {name: float(token_errors(outputs[name], wanted[name]).mean()) for name in vectors}
    listed = " and ".join(f"{name} by {error:.1%}" for name, error in errors.items())
    if (worst := max(errors.values())) > _NOTABLE_ERROR:
        return Finding("warning", "embeddings", f"Rounding moves {listed}. Try more bits.", figure=worst)
    return Finding("passed", "embeddings", f"Rounding moves {listed}.", figure=worst)
