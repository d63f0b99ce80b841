"""What logits miss: token ids, the chat template, stop ids, processor settings and the licence."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.tokenizer import load_tokenizer, stop_ids
from mlx_assay.errors import InputError
from mlx_assay.tasks.probes import chat_text, conversation, plain_texts
from mlx_assay.verify.context import ModelPair
from mlx_assay.verify.finding import Fault
from mlx_assay.verify.report.schema import Check

_LICENCES = ("licen[cs]e*", "copying*")
_OTHER_FILES = (*_LICENCES, "notice*", "use_policy*", "generation_config.json", "*processor_config.json")
_AWKWARD = "  two spaces,\ttab\r\n\n1234567.89 ÀÉ ﬁ 🙂 UPPER lower's <b> "
# How transformers says which class to use. They change from version to version, and change no pixel.
_CLASS_KEYS = ("auto_map", "processor_class", "image_processor_type", "feature_extractor_type")


def check_companions(
    subject: ModelPair, tokenizer: Any, *, trust_remote_code: bool
) -> Iterator[Check | Fault]:
    """`tokenizer` is the source's, or None if it has none."""
    folder, source = subject.folder, subject.source.checkpoint
    if tokenizer is not None:
        try:
            same = _tokenizer_files(folder) == _tokenizer_files(source)
            ours = tokenizer if same else load_tokenizer(folder.folder(), trust_remote_code=trust_remote_code)
        except InputError:
            yield Fault(
                "tokenizer", "tokenizer", "The tokenizer is missing or damaged. Copy in the source's files."
            )
        else:
            yield _token_ids(ours, tokenizer)
            yield _chat_template(ours, tokenizer)
            yield _stop_ids(stop_ids(folder, ours), stop_ids(source, tokenizer), tokenizer)
    if (wanted := _processor_settings(source)) and not subject.lost_sight:
        yield _processor(_processor_settings(folder), wanted)
    if licences := _named(source, _LICENCES):
        if _named(folder, _LICENCES):
            yield Check(name="licence", status="passed", detail="The folder has a licence file.")
        else:
            detail = (
                f"The licence is missing. Copy in the source's {licences[0]} before you share the folder."
            )
            yield Check(name="licence", status="warning", detail=detail)


def _named(checkpoint: Checkpoint, patterns: tuple[str, ...]) -> list[str]:
    return [name for name in checkpoint.companions if any(fnmatchcase(name.lower(), p) for p in patterns)]


def _tokenizer_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    names = set(checkpoint.companions) - set(_named(checkpoint, _OTHER_FILES))
    return {name: checkpoint.source.path(name).read_bytes() for name in names}


def _token_ids(ours: Any, theirs: Any) -> Check | Fault:
    if ours is not theirs:
        texts = plain_texts() | {
            "odd spacing": _AWKWARD,
            "special tokens": " ".join(theirs.get_added_vocab()),
        }
        for kind, text in texts.items():
            if ours(text, verbose=False)["input_ids"] != theirs(text, verbose=False)["input_ids"]:
                return Fault(
                    "tokenizer", "tokenizer", f"The tokenizer gives other token ids for {kind} text."
                )
        vocabulary = ours.get_vocab()
        if moved := [token for token, index in theirs.get_vocab().items() if vocabulary.get(token) != index]:
            return Fault(
                "tokenizer", "tokenizer", f"The tokenizer has other token ids, as for {min(moved)[:40]!r}."
            )
    return Check(name="token ids", status="passed", detail="The tokenizer gives the source's ids.")


def _chat_template(ours: Any, theirs: Any) -> Check | Fault:
    turns, system = conversation(), [{"role": "system", "content": "Answer briefly."}]
    if not theirs.chat_template:
        return Check(name="chat template", status="passed", detail="The source has none.")
    for messages in () if ours is theirs else (turns[:1], turns[:4], system + turns[:3]):
        for prompt in (True, False):
            if chat_text(ours, messages, prompt=prompt) != chat_text(theirs, messages, prompt=prompt):
                problem = "writes another prompt than the source's" if ours.chat_template else "is missing"
                return Fault("chat_template", "template", f"The chat template {problem}.")
    return Check(name="chat template", status="passed", detail="It writes the source's prompts.")


def _stop_ids(ours: frozenset[int], theirs: frozenset[int], tokenizer: Any) -> Check | Fault:
    said = f"The stop ids (eos_token_id) are {sorted(ours)}, and the source's are {sorted(theirs)}."
    # Adding a template's end-of-turn token is a common and sound repair.
    if theirs - ours or ours - theirs - set(tokenizer.get_added_vocab().values()):
        return Fault("generation_config.json", "stop", said)
    if ours != theirs:
        return Check(name="stop ids", status="warning", detail=said)
    return Check(name="stop ids", status="passed", detail=f"They are the source's: {sorted(ours)}.")


def _processor_settings(checkpoint: Checkpoint) -> Config:
    """transformers 5 nests the image processor's settings in the processor's file, and 4 keeps them apart."""
    outer = checkpoint.json("processor_config.json")
    nested = outer.pop("image_processor", None)
    settings = (
        checkpoint.json("preprocessor_config.json") | outer | (nested if isinstance(nested, dict) else {})
    )
    return {key: value for key, value in settings.items() if key not in _CLASS_KEYS and value is not None}


def _processor(ours: Config, theirs: Config) -> Check | Fault:
    if not ours:
        return Fault("preprocessor_config.json", "processor", "The processor settings are missing.")
    # A nested processor, such as one for video, is saved again with all its defaults.
    plain = [key for key, value in theirs.items() if not key.endswith("_processor")]
    if key := next((key for key in plain if key in ours and ours[key] != theirs[key]), None):
        cause = f"The processor setting {key} is {str(ours[key])[:80]} and should be {str(theirs[key])[:80]}."
        return Fault("preprocessor_config.json", "processor", cause)
    if absent := [key for key in plain if key not in ours]:
        detail = f"The processor settings lack the source's {', '.join(absent[:5])}, so defaults apply."
        return Check(name="processor", status="warning", detail=detail)
    return Check(name="processor", status="passed", detail="Its settings are the source's.")
