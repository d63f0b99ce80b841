"""Which files are a model's: those with a name that a loader asks for, and those that its configs name.

A file that only looks like one of them may be anyone's, so it is neither uploaded nor deleted.
"""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePosixPath
from typing import Any

from mlx_assay.checkpoint.companions import is_companion, is_step_file
from mlx_assay.checkpoint.formats.sentence import is_dense_file
from mlx_assay.checkpoint.reader import CONFIG, INDEX
from mlx_assay.checkpoint.source import is_draft_file
from mlx_assay.checkpoint.text import Config, parse_object
from mlx_assay.convert.record import RECIPE, RECORD, SENSITIVITY
from mlx_assay.errors import InputError
from mlx_assay.quantize.kv import setting as kv
from mlx_assay.transforms.basis import BASIS
from mlx_assay.verify.report.schema import PAGE, REPORT

PLOT = "parity.png"
OURS = (REPORT, PAGE, PLOT, RECORD, RECIPE, SENSITIVITY, BASIS, kv.PROFILE, kv.PLOT)
CONFIGS = (
    *(CONFIG, "generation_config.json", "tokenizer_config.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json"),
)
_TOKENIZER_FILES = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "vocab-src.json", "vocab-tgt.json", "merges.txt", "normalizer.json"),
    *("tokenizer.model", "tiktoken.model", "spiece.model", "spm.model", "spm_char.model"),
    *("sentencepiece.model", "sentencepiece.bpe.model", "chat_template.jinja", "chat_template.json"),
)
# Mistral numbers its tokenizers, and transformers loads every template in that folder.
_TOKENIZER_SERIES = re.compile(r"tokenizer\.model\.v\d+(m\d+)?|additional_chat_templates/[^/.][^/]*\.jinja")
WEIGHTS = re.compile(r"(model(-\d+-of-\d+)?|weights(\.\d+)?)\.safetensors")
_TERMS = r"(model|code|weights|apache|mit|bsd|l?gpl|lesser|llama|gemma|qwen|deepseek)([-_.]?\d){0,2}"
_DOCUMENT = r"(\.(txt|md|rst|pdf|html))?"
LICENCE = re.compile(rf"(licen[cs]e|copying)([-_.]{_TERMS})?{_DOCUMENT}", re.IGNORECASE)
_NOTICE = re.compile(rf"(notices?|use_policy){_DOCUMENT}", re.IGNORECASE)
# Not every `*_file`: a trainer may have noted its `train_file` in a config.
_FILE_KEY = re.compile(r"(\w+_)?(vocab|merges|tokenizer|tokens|tokens_map|spm|sp_model|bpe|template)_files?")
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from[ \t]+\.(\w*)[ \t]+import[ \t]+(\([^)]*\)|.*)", re.MULTILINE)

Read = Callable[[str], bytes]


def is_loaded(name: str) -> bool:
    """Whether a loader asks for a config, tokenizer or template by this name."""
    is_listed = name in CONFIGS or name in _TOKENIZER_FILES or is_step_file(name)
    return is_listed or bool(_TOKENIZER_SERIES.fullmatch(name))


def small_files(names: Collection[str], read: Read) -> list[str]:
    """Of a folder's files, the configs, tokenizer, templates, licence and the code that they need."""
    configs = [as_config(read(name)) for name in CONFIGS if name in names]
    found = {name for name in names if is_loaded(name) or LICENCE.fullmatch(name) or _NOTICE.fullmatch(name)}
    found |= {name for config in configs for name in _named_data(config) if name in names}
    unread = [name for config in configs for name in _named_code(config)]
    while unread:
        if (name := unread.pop()) in names and name not in found:
            found.add(name)
            code = read(name).decode("utf-8-sig", errors="replace")
            for module, members in _RELATIVE_IMPORT.findall(code):
                unread += [f"{word}.py" for word in re.findall(r"\w+", module or members)]
            # A tokenizer with code of its own names its vocabulary there.
            quoted = set(re.findall(r"""["']([\w.-]+)(?=["'])""", code)).intersection(names)
            found |= {other for other in quoted if is_companion(other) and not other.endswith(".py")}
    return sorted(found)


def replaced_files(names: Collection[str], read: Read) -> set[str]:
    """Of a repo's files, those that must go with its model: a leftover template would outrank the new one."""
    found = {
        name
        for name in names
        if is_loaded(name) or is_draft_file(name) or is_dense_file(name) or name in (INDEX, *OURS)
    }
    for config in CONFIGS:
        if config in names:
            found |= {name for name in _named_data(as_config(read(config))) if name in names}
    return found | weight_files(names, read)


def weight_files(names: Collection[str], read: Read) -> set[str]:
    listed = as_config(read(INDEX)).get("weight_map") if INDEX in names else None
    shards = {shard.removeprefix("./") for shard in strings(listed) if shard.endswith(".safetensors")}
    return {name for name in names if name in shards or WEIGHTS.fullmatch(name)}


def as_config(content: bytes) -> Config:
    """A file that is not a JSON object names nothing."""
    try:
        return parse_object(content.decode("utf-8-sig", errors="replace"), "")
    except InputError:
        return {}


def strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)


def _entries(config: Config) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield key, value
        if isinstance(value, dict):
            yield from _entries(value)


def _named_data(config: Config) -> Iterator[str]:
    for key, value in _entries(config):
        if _FILE_KEY.fullmatch(key):
            yield from (PurePosixPath(path).name for path in strings(value))


def _named_code(config: Config) -> Iterator[str]:
    for key, value in _entries(config):
        if key == "model_file":
            yield from (name for name in strings(value) if name.endswith(".py"))
        elif key in ("auto_map", "custom_pipelines"):
            # Each is `module.Class`, after any `owner/repo--`.
            yield from (f"{target.rpartition('--')[2].rpartition('.')[0]}.py" for target in strings(value))
