"""Are the folder's tokenizer, chat templates and stop ids the source's?"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.templates import DEFAULT, PROCESSOR_PLACES, Template, in_use, stored_templates
from mlx_assay.checkpoint.tokenizer import (
    EOS_KEY,
    GENERATION_CONFIG,
    eos_ids,
    listed_stop_ids,
    load_tokenizer,
    stop_ids,
)
from mlx_assay.convert.record import RECORD
from mlx_assay.log import logger
from mlx_assay.upstream.source_text import imposed_tokenizer_class
from mlx_assay.verify.context import Context
from mlx_assay.verify.files.pipeline import LoadedTokenizer, chat_handlers, file_findings, loaded_findings
from mlx_assay.verify.files.templates import rendered_turn_end, template_findings
from mlx_assay.verify.finding import Finding, failed

# transformers chooses a tokenizer's class by these keys of config.json.
_CLASS_KEYS = ("model_type", "tokenizer_class")


def check(context: Context) -> Iterator[Finding]:
    pair = context.pair
    # The `settings` check fails a damaged file.
    if context.changes.damage:
        return
    if context.tokenizer is None:
        if added := context.changes.of("tokenizer") + context.changes.of("template"):
            yield Finding("warning", "tokenizer", f"The source has no tokenizer to compare {added[0]} with.")
        return
    findings = list(_tokenizer(context))
    yield from findings
    if all(finding.status != "failed" for finding in findings):
        yield Finding(
            "passed", "token ids", "The tokenizer's whole pipeline and vocabulary are the source's."
        )
    ours, theirs = stored_templates(pair.folder), stored_templates(pair.source.checkpoint)
    has_processor = bool(pair.source.family.image_inputs) and not pair.is_text_only
    yield from template_findings(ours, theirs, context.tokenizer, has_processor=has_processor)
    if pair.predicts_tokens:
        yield _stop_ids(pair.folder, pair.source.checkpoint, theirs, context.tokenizer)


def _tokenizer(context: Context) -> Iterator[Finding]:
    folder, source, changes = context.pair.folder, context.pair.source.checkpoint, context.changes
    names, trusts = changes.of("tokenizer"), context.options.trust_remote_code
    if not names and all(folder.config.get(key) == source.config.get(key) for key in _CLASS_KEYS):
        return
    # Trust in the source's code is no trust in other code.
    trusts = trusts and all(changes.states[name] == "lost" for name in changes.of("code"))
    path = folder.folder()
    try:
        ours = LoadedTokenizer(folder, load_tokenizer(path, trust_remote_code=trusts))
        ours.tokenizer("a")
    except (OSError, KeyboardInterrupt, SystemExit):
        raise
    # A setting of the wrong type raises only when it is used, and a panic in tokenizers is no Exception.
    except BaseException:
        logger.debug("The folder's tokenizer does not work:", exc_info=True)
        yield failed(
            "tokenizer", "tokenizer", "The tokenizer is missing or damaged. Copy in the source's files."
        )
        return
    if not names and type(ours.tokenizer) is type(context.tokenizer):
        return
    theirs = LoadedTokenizer(source, context.tokenizer)
    findings = list(loaded_findings(ours, theirs))
    yield from (_with_imposed_class(finding, ours, theirs) for finding in findings)
    if all(finding.status != "failed" for finding in findings):
        for name in names:
            yield from file_findings(name, changes.states[name], ours, theirs)
        if context.pair.source.family.runtime == "mlx-lm":
            yield from chat_handlers(ours, theirs, trust_remote_code=trusts)


def _with_imposed_class(finding: Finding, ours: LoadedTokenizer, theirs: LoadedTokenizer) -> Finding:
    """The folder's type may differ from its source's, and some types bring a class that no file overrules."""
    model_type = str(ours.checkpoint.config.get("model_type"))
    got, wanted = type(ours.tokenizer).__name__, type(theirs.tokenizer).__name__
    if finding.status != "failed" or imposed_tokenizer_class(model_type, wanted) != got:
        return finding
    cause = (
        f"For a {model_type} folder, transformers takes {got} whatever the files declare, and the source's "
        f"tokenizer is a {wanted}. In your own code, load the tokenizer from the source."
    )
    return replace(finding, cause=f"{finding.cause} {cause}")


def _stop_ids(folder: Checkpoint, source: Checkpoint, templates: list[Template], tokenizer: Any) -> Finding:
    """`tokenizer` is the source's. Every runtime adds its end token, and the folder's has the same."""
    always = set(eos_ids({EOS_KEY: tokenizer.eos_token_id}))
    wanted = set(stop_ids(source, tokenizer))
    template = in_use(templates, PROCESSOR_PLACES).get(DEFAULT)
    if template and (end := rendered_turn_end(template, tokenizer)) is not None:
        wanted.add(end)
    file, section = _stop_section(folder)
    named, seen = section.get(EOS_KEY), always.union(eos_ids(section))
    said = f"A stock runtime's stop ids (eos_token_id) are {sorted(seen)}, and should be {sorted(wanted)}."

    if named is not None and eos_ids(section) != (named if isinstance(named, list) else [named]):
        return failed(file, "stop", f"In {file}, eos_token_id is not an id or a list of ids.")
    if seen - wanted:
        return failed(file, "stop", said)
    if extra := set(listed_stop_ids(folder)) - wanted:
        return failed(CONFIG, "stop", f"config.json names the stop id {min(extra)}, which the source lacks.")
    if missing := wanted - seen:
        if 0 <= (first := min(missing)) < len(tokenizer):
            said += f" A reply runs on past {str(tokenizer.convert_ids_to_tokens(first))[:40]!r}."
        if missing & _due_stop_ids(folder, source, tokenizer):
            return failed(file, "stop", f"{said} Add {first} to {file}.")
        return Finding("warning", "stop ids", f"{said} The source has the same gap. Add {first} to {file}.")
    if lost := set(eos_ids(source.config)) - always - set(eos_ids(folder.config)):
        cause = (
            f"config.json lacks the stop id {min(lost)}, so a runtime that reads only that file misses it."
        )
        return Finding("warning", "stop ids", cause)
    return Finding("passed", "stop ids", f"A stock runtime reads them all: {sorted(seen)}.")


def _stop_section(checkpoint: Checkpoint) -> tuple[str, Config]:
    """In mlx-lm and mlx-vlm, the generation config's ids replace the config's."""
    generation = checkpoint.json(GENERATION_CONFIG)
    return (GENERATION_CONFIG, generation) if generation.get(EOS_KEY) else (CONFIG, checkpoint.config)


def _due_stop_ids(folder: Checkpoint, source: Checkpoint, tokenizer: Any) -> set[int]:
    """Those whose lack is the folder's fault. Another converter may only have copied the source's gap."""
    if RECORD in folder.source.files:
        return set(stop_ids(source, tokenizer))
    gained = set(listed_stop_ids(folder)) - set(listed_stop_ids(source))
    return gained.union(eos_ids(_stop_section(source)[1]))
