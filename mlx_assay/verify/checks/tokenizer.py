"""Does the folder's tokenizer give the source's token ids, chat prompts and stop ids?"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.tokenizer import load_tokenizer, stop_ids
from mlx_assay.errors import InputError
from mlx_assay.log import logger
from mlx_assay.tasks.text import chat_text, conversation, plain_texts
from mlx_assay.verify.context import Context
from mlx_assay.verify.finding import Finding, failed

_NOT_THE_TOKENIZERS = (
    *("licen[cs]e*", "copying*", "notice*", "use_policy*"),
    *("generation_config.json", "*processor_config.json"),
)
_AWKWARD = "  two spaces,\ttab\r\n\n1234567.89 ÀÉ ﬁ 🙂 UPPER lower's <b> "


def check(context: Context) -> Iterator[Finding]:
    folder, source = context.pair.folder, context.pair.source.checkpoint
    ours = theirs = context.tokenizer
    if theirs is None:
        return
    if _tokenizer_files(folder) != _tokenizer_files(source):
        path = folder.folder()
        try:
            ours = load_tokenizer(path, trust_remote_code=context.options.trust_remote_code)
        except InputError:
            logger.debug("The folder's tokenizer does not load:", exc_info=True)
            cause = "The tokenizer is missing or damaged. Copy in the source's files."
            yield failed("tokenizer", "tokenizer", cause)
            return
    yield _token_ids(ours, theirs)
    yield _chat_template(ours, theirs)
    yield _stop_ids(stop_ids(folder, ours), stop_ids(source, theirs), theirs)


def _tokenizer_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    return {
        name: checkpoint.source.path(name).read_bytes()
        for name in checkpoint.companions
        if not any(fnmatchcase(name.lower(), pattern) for pattern in _NOT_THE_TOKENIZERS)
    }


def _token_ids(ours: Any, theirs: Any) -> Finding:
    if ours is not theirs:
        texts = plain_texts() | {
            "odd spacing": _AWKWARD,
            "special tokens": " ".join(theirs.get_added_vocab()),
        }
        for kind, text in texts.items():
            if ours(text, verbose=False)["input_ids"] != theirs(text, verbose=False)["input_ids"]:
                return failed(
                    "tokenizer", "tokenizer", f"The tokenizer gives other token ids for {kind} text."
                )
        vocabulary = ours.get_vocab()
        if moved := [token for token, index in theirs.get_vocab().items() if vocabulary.get(token) != index]:
            return failed(
                "tokenizer", "tokenizer", f"The tokenizer has other token ids, as for {min(moved)[:40]!r}."
            )
    return Finding("passed", "token ids", "The tokenizer gives the source's ids.")


def _chat_template(ours: Any, theirs: Any) -> Finding:
    turns, system = conversation(), [{"role": "system", "content": "Answer briefly."}]
    if not theirs.chat_template:
        return Finding("passed", "chat template", "The source has none.")
    for messages in () if ours is theirs else (turns[:1], turns[:4], system + turns[:3]):
        for prompt in (True, False):
            if chat_text(ours, messages, prompt=prompt) != chat_text(theirs, messages, prompt=prompt):
                problem = "writes another prompt than the source's" if ours.chat_template else "is missing"
                return failed("chat_template", "template", f"The chat template {problem}.")
    return Finding("passed", "chat template", "It writes the source's prompts.")


def _stop_ids(ours: frozenset[int], theirs: frozenset[int], tokenizer: Any) -> Finding:
    said = f"The stop ids (eos_token_id) are {sorted(ours)}, and the source's are {sorted(theirs)}."
    # Adding a template's end-of-turn token is a common and sound repair.
    if theirs - ours or ours - theirs - set(tokenizer.get_added_vocab().values()):
        return failed("generation_config.json", "stop", said)
    if ours != theirs:
        return Finding("warning", "stop ids", said)
    return Finding("passed", "stop ids", f"They are the source's: {sorted(ours)}.")
