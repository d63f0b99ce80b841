"""What transformers makes of a config, a generation config and a template, where it has no public call."""

import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import chat_template_utils


def settings_read(config: Any) -> dict[str, Any]:
    """A parsed config's values. It keeps any key, so only its source tells which ones are read."""
    words = _words_beside(type(config).__module__)
    values = {
        key: value for key, value in config.to_dict().items() if key in words or hasattr(type(config), key)
    }
    sections = {key: vars(config).get(key) for key in values}
    return values | {
        key: settings_read(section)
        for key, section in sections.items()
        if isinstance(section, transformers.PreTrainedConfig)
    }


@cache
def _words_beside(module: str) -> frozenset[str]:
    file = Path(str(sys.modules[module].__file__))
    files = [file, file.with_name(file.name.replace("configuration_", "modeling_"))]
    texts = [each.read_text(encoding="utf-8") for each in files if each.is_file()]
    return frozenset(re.findall(r"\w+", " ".join(texts)))


def generation_defaults() -> dict[str, Any]:
    """What `generate` takes for a key that no file sets: `_get_default_generation_params`."""
    return transformers.GenerationConfig._get_default_generation_params()


def template_tree(text: str) -> Any:
    """A template's syntax tree. Raises whatever `_compile_jinja_template`, which chats go through, raises."""
    return chat_template_utils._compile_jinja_template(text).environment.parse(text)
