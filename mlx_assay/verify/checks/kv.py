"""With --kv-bits, does a quantized KV cache lose no more than --max-kl?"""

from collections.abc import Iterator

from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding
from mlx_assay.verify.verdict import KV


def check(context: Context) -> Iterator[Finding]:
    if (loss := context.kv_loss) is None:
        return
    limit = context.settings.max_kl
    figures = f"its KL is {loss.kl:.3g}, and the limit {limit:g}"
    if loss.kl <= limit:
        yield Finding("passed", "KV cache", f"A {loss.bits}-bit cache passes: {figures}.", KV, loss.kl, limit)
    else:
        cause = f"The model is right, but a {loss.bits}-bit cache loses too much: {figures}."
        yield Finding("failed", "KV cache", f"{cause} Try a higher --kv-bits.", KV, loss.kl, limit)
