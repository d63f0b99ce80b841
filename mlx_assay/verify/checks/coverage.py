"""What could this verification not show? These findings never fail a folder."""

from collections.abc import Iterator

from mlx_assay.tasks.lengths import MOST_TOKENS, Limit, reachable_limits
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding


def check(context: Context) -> Iterator[Finding]:
    pair = context.pair
    if context.runs and pair.predicts_tokens:
        reached = max(len(probe.ids) for probe in context.probes.exact if probe.kind != "image")
        for limit in reachable_limits(pair.source.config, pair.folder.config):
            yield _past(limit, reached)
        if context.tokenizer is None:
            yield Finding(
                "warning", "token ids", "The source has no tokenizer, so random ids stood in for text."
            )
    if context.runs and pair.is_text_only:
        yield Finding("warning", "image", "The folder lacks the source's vision tower, and takes text only.")
    if context.source_is_copy:
        cause = "The source is this folder, a copy of it or made from it, so it shares the folder's faults."
        yield Finding("warning", "source", cause)


def _past(limit: Limit, reached: int) -> Finding:
    place, prompts = f"past the {limit.name}", f"Prompts past the {limit.name} of {limit.tokens:,} tokens"
    if limit.tokens < reached:
        return Finding("passed", place, f"{prompts} were covered, up to {reached:,}.")
    advice = "Add --long." if limit.tokens < MOST_TOKENS else "Even --long stops at 32,768."
    return Finding("skipped", place, f"{prompts} were not covered. {advice}")
