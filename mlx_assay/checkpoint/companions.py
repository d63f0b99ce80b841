"""The files that travel with a model: tokenizer, templates, processor settings and licence."""

import codecs
import re
from fnmatch import fnmatchcase

from mlx_assay.checkpoint.source import STEP_FOLDER, Source, read_range
from mlx_assay.checkpoint.text import LFS_POINTER, read_json, read_text
from mlx_assay.disk import folded
from mlx_assay.errors import InputError

MODULES = "modules.json"
"""sentence-transformers' list of steps, which is the one JSON companion that holds no object."""
_VOCABULARIES = ("*.model", "tokenizer.model.v*", "*.tiktoken", "vocab*.json", "vocab*.txt", "tekken.json")
_LICENCES = ("licen[cs]e*", "notice*", "use_policy*", "copying*")
# In lower case. `*.py` is a tokenizer's or processor's remote code, which is copied and never run.
_PATTERNS = (
    *("tokenizer*", *_VOCABULARIES, "merges.txt", "bpe.codes", "emoji.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template*", "additional_chat_templates/*"),
    *("generation_config.json", "*processor_config.json", "*.py"),
    *("normalizer.json", *_LICENCES),
)
_STEP_FILES = re.compile(
    rf"(modules|config_sentence_transformers|sentence_[\w-]+_config|{STEP_FOLDER}/config)\.json"
)
# Parsing a vocabulary would double the time of a small conversion, so only its end is looked at.
_PARSED_BYTES = 200_000


def companion_names(source: Source) -> list[str]:
    """Of names that a Mac takes for one file, only the one nearest to lower case, which loaders ask for."""
    names = list(filter(is_companion, source.files))
    kept = {folded(name): name for name in sorted(names)}
    return [name for name in names if kept[folded(name)] == name]


def notes_on_twins(source: Source) -> tuple[str, ...]:
    kept = {folded(name): name for name in companion_names(source)}
    return tuple(
        f"{name} is left out: on a Mac it would be the same file as {kept[folded(name)]}."
        for name in filter(is_companion, source.files)
        if kept[folded(name)] != name
    )


def is_companion(name: str) -> bool:
    if is_step_file(name):
        return True
    return "/." not in f"/{name}" and any(
        fnmatchcase(name.lower(), pattern) and name.count("/") == pattern.count("/") for pattern in _PATTERNS
    )


def is_step_file(name: str) -> bool:
    """Whether sentence-transformers reads what to do around the network from this file."""
    return _STEP_FILES.fullmatch(name) is not None


def is_licence(name: str) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in _LICENCES)


def is_vocabulary(name: str) -> bool:
    """Whether transformers can build a tokenizer from this file, with no tokenizer.json."""
    return any(fnmatchcase(name.lower(), pattern) for pattern in _VOCABULARIES)


def has_harmful_bom(source: Source, name: str) -> bool:
    """Loaders fail on a byte order mark, or make it part of the prompt. A licence may keep its own."""
    has_bom = read_range(source.path(name), 0, len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    return has_bom and (name.endswith((".json", ".jinja")) or name.startswith(("merges", "vocab")))


def check_companion(source: Source, name: str) -> None:
    """Refuse a file that would leave the folder without a working tokenizer."""
    path, size = source.path(name), source.files[name]
    if read_range(path, 0, len(LFS_POINTER)) == LFS_POINTER.encode():
        raise InputError(f"{name} is a Git LFS pointer. Run `git lfs pull` in {source.id}.")
    if name.endswith(".jinja") or name == MODULES:
        read_text(path)
    elif name.endswith(".json") and (
        size <= _PARSED_BYTES or not read_range(path, size - 64, size).rstrip().endswith(b"}")
    ):
        read_json(path)
