"""The checks in order, and the loop that runs them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from mlx_assay.errors import InputError, unexpected
from mlx_assay.log import logger
from mlx_assay.verify import behaviour, draft
from mlx_assay.verify.checks import (
    config,
    coverage,
    decoding,
    function,
    kv,
    loss,
    reference,
    runtimes,
    settings,
    structure,
    tokenizer,
    weights,
)
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding
from mlx_assay.verify.verdict import verdict


class Check(NamedTuple):
    name: str
    run: Callable[[Context], Iterable[Finding]]
    needs: Literal["nothing", "fit", "run", "no fault"]
    """Tensors that `fit` the model, a model that can `run`, or `no fault` in the conversion so far.

    If a need is not met, an earlier check has failed the folder and said why.
    """


# The first fault becomes the verdict, so a cause comes before what follows from it.
CHECKS = (
    Check("reference", reference.check, "nothing"),
    Check("structure", structure.check, "nothing"),
    Check("function", function.check, "fit"),
    Check("weights", weights.check, "run"),
    Check("settings", settings.check, "fit"),
    Check("tokenizer", tokenizer.check, "fit"),
    Check("decoding", decoding.check, "no fault"),
    Check("runtimes", runtimes.check, "no fault"),
    # After the runs, which can name the layer at which a wrong value acts.
    Check("config", config.check, "no fault"),
    Check("draft", draft.check, "no fault"),
    Check("loss", loss.check, "no fault"),
    Check("kv", kv.check, "no fault"),
    Check("behaviour", behaviour.check, "no fault"),
    Check("coverage", coverage.check, "nothing"),
)


def run_checks(context: Context, checks: Sequence[Check]) -> list[Finding]:
    """An unexpected exception becomes an `error` finding. It ends the run, since no verdict can follow."""
    findings: list[Finding] = []
    for check in checks:
        try:
            if _can_run(check, context, findings):
                for finding in check.run(context):
                    layer = context.pair.layout.layer_of(finding.place)
                    findings.append(replace(finding, check=check.name, layer=layer))
        except (InputError, OSError):
            raise
        except Exception as error:
            logger.debug("The %s check raised:", check.name, exc_info=True)
            return [*findings, Finding("error", check.name, unexpected(error), check=check.name)]
    return findings


def _can_run(check: Check, context: Context, findings: list[Finding]) -> bool:
    match check.needs:
        case "fit":
            return context.fits
        case "run":
            return context.runs
        case "no fault":
            return verdict(findings).fault is None
    return True
