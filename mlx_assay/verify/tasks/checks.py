"""The checks of a task in order: its own, among those that any model gets."""

import shlex
from collections.abc import Iterator
from typing import Any

from mlx_assay.checkpoint.formats.sentence import PIPELINE
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.runtimes.process import WorkerFailed
from mlx_assay.verify.checks.config import is_inert
from mlx_assay.verify.checks.loss import past_limit
from mlx_assay.verify.checks.table import CHECKS, Check
from mlx_assay.verify.context import Context
from mlx_assay.verify.diagnose.config import ABSENT, described, differing_keys, value_at
from mlx_assay.verify.finding import Finding, failed
from mlx_assay.verify.tasks.advice import better_flags
from mlx_assay.verify.tasks.context import TaskContext, TaskRun
from mlx_assay.verify.tasks.retrieval import RetrievalContext
from mlx_assay.verify.tasks.speech import SpeechContext
from mlx_assay.verify.verdict import LOSS, RUNTIME

_PLACE = "stock runtime"
_CONTEXTS = {"embedding": RetrievalContext, "reranking": RetrievalContext, "speech": SpeechContext}


def open_context(pair: Any, *rest: Any) -> Context:
    """The Context of a pair's task. The arguments are a Context's."""
    return _CONTEXTS.get(pair.source.family.task, Context)(pair, *rest)


def checks_for(context: Context) -> list[Check]:
    if not isinstance(context, TaskContext):
        return list(CHECKS)
    usual = {check.name: check for check in CHECKS}
    return [
        usual["reference"],
        # A lost file is the cause of the missing tensor, or of the wrong result, that follows from it.
        Check("steps", lambda _: context.step_findings(), "nothing"),
        usual["structure"],
        *(
            usual[name]._replace(needs="no fault")
            for name in ("function", "weights", "settings", "tokenizer")
        ),
        Check("config", lambda _: _config(context), "no fault"),
        Check("runtimes", lambda _: _runtime(context), "no fault"),
        Check("loss", lambda _: _loss(context), "no fault"),
        usual["coverage"],
    ]


def _config(context: TaskContext) -> Iterator[Finding]:
    """A changed value may act only past the probes' lengths. A lost one shows in the stock runtime's run."""
    folder, source = context.pair.folder.config, context.pair.source.config
    changed = [
        key
        for key in differing_keys(folder, source)
        if not (is_inert(key) or key[0] in (PIPELINE, "tie_word_embeddings", "eos_token_id"))
        and value_at(folder, key) not in (ABSENT, None, value_at(context.pair.source.checkpoint.config, key))
        and value_at(source, key) is not ABSENT
    ]
    if changed:
        yield failed(CONFIG, "config", described(CONFIG, changed, folder, source))


def _runtime(context: TaskContext) -> Iterator[Finding]:
    stock, task = context.stock_run, context.task
    if isinstance(stock, WorkerFailed):
        yield Finding(
            "error", _PLACE, f"{task.runtime} did not run ({stock}). `mlx-assay --debug` shows its output."
        )
        return
    if not isinstance(stock, TaskRun):
        yield failed(_PLACE, RUNTIME, f"{task.runtime} cannot run this folder ({stock}).")
        return
    # Each of the two runs has its own rounding.
    wrong = [probe for probe, found in context.stock_gaps.items() if found.excess > 2]
    error = max(found.absolute for found in context.stock_gaps.values())
    if wrong:
        cause = (
            f"In float32, {task.runtime}'s {task.outputs} depart by {error:.2g} on the {wrong[0].kind} probe."
        )
        yield failed(_PLACE, RUNTIME, cause)
    elif context.deviations:
        yield Finding("warning", _PLACE, " ".join(f"{found}." for found in context.deviations))
    else:
        cause = f"The card's snippet gives float32 {task.outputs} within {error:.1g} of the checked ones."
        yield Finding("passed", _PLACE, cause, figure=error)
    yield from stock.findings


def _loss(context: TaskContext) -> Iterator[Finding]:
    task, limit, dtype = context.task, context.max_kl, context.dtype.name
    if not isinstance(context.stock_run, TaskRun):
        return
    if (loss := context.as_run) is None:
        # Whisper's runtimes compute in float16 unless the folder is in float32.
        wider = "bfloat16" if dtype == "float16" and task.name != "speech" else "float32"
        cause = (
            f"In {dtype}, {task.runtime}'s {task.outputs} hold NaN or infinity. Convert with --dtype {wider}."
        )
        yield Finding("failed", "loss", cause, LOSS)
        return
    if context.takes_advice and loss.kl > min(task.grades["good"], limit):
        context.advice = better_flags(context, loss.kl)
    if loss.passed:
        yield Finding("passed", "loss", f"The {task.loss} is {loss.kl:.3g}.", LOSS, loss.kl, limit, task.loss)
        return
    if context.advice:
        way_out = f"Convert with `{shlex.join(context.advice[0].flags)}`"
    else:
        way_out = "Try more bits or --effort normal" if context.is_quantized else "Use --dtype float32"
    culprit = "quantization" if context.is_quantized else dtype
    cause = past_limit(culprit, task.loss, loss.kl, limit, f"{way_out}, or accept")
    yield Finding("failed", "loss", cause, LOSS, loss.kl, limit, task.loss)
