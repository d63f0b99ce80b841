"""A checkpoint's tokenizer, chat template and stop ids."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.templates import (
    DEFAULT,
    PROCESSOR_PLACES,
    TOKENIZER_CONFIG,
    in_use,
    stored_templates,
    turn_end,
)
from mlx_assay.checkpoint.text import MAX_TEXT_BYTES, read_json
from mlx_assay.errors import InputError

_STRINGS_TO_PARTS = (
    "{% set chat = namespace(turns=[]) %}{% for turn in messages %}"
    "{% set chat.turns = chat.turns + [dict(turn, content=[{'type': 'text', 'text': turn.content}])"
    " if turn.content is string else turn] %}"
    "{% endfor %}{% set messages = chat.turns %}\n"
)
_WORDS = "a plain message"

TOKENIZER = "tokenizer.json"
GENERATION_CONFIG = "generation_config.json"
EOS_KEY = "eos_token_id"


def adopt_processor_template(tokenizer: Any, folder: Path) -> None:
    """A processor keeps its template in a file of its own, and gives it each message as a list of parts.

    Such a template drops a message that is a string, with no error.
    """
    if (path := folder / "chat_template.json").is_file():
        tokenizer.chat_template = read_json(path).get("chat_template") or tokenizer.chat_template
    if not isinstance(tokenizer.chat_template, str):
        return
    if _WORDS not in _sample_chat(tokenizer):
        tokenizer.chat_template = _STRINGS_TO_PARTS + tokenizer.chat_template
    # A processor adds this token where the template leaves it out, and a tokenizer does not.
    adds_bos = tokenizer.bos_token and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    if adds_bos and not _sample_chat(tokenizer).startswith(tokenizer.bos_token):
        tokenizer.chat_template = "{{ bos_token }}{# #}\n" + tokenizer.chat_template


def _sample_chat(tokenizer: Any) -> str:
    try:
        return tokenizer.apply_chat_template([{"role": "user", "content": _WORDS}], tokenize=False)
    except Exception:  # A template is a program, and may raise anything.
        return ""


def load_tokenizer(folder: str | Path, *, trust_remote_code: bool = False) -> Any:
    """The transformers tokenizer of a local folder."""
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    # transformers would check an unknown family's config as a bare one, which LongRoPE's keys break.
    config = read_json(Path(folder, CONFIG))
    known = config.get("model_type") in CONFIG_MAPPING
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=None if known else PreTrainedConfig(), trust_remote_code=trust_remote_code
        )
    # The tokenizers library raises plain Exception for a damaged file.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        # A vocabulary may need a package, which transformers then names.
        way_out = "" if "pip install" in cause else " Copy in the source's files."
        raise InputError(f"Cannot load the tokenizer in {folder}: {cause}{way_out}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{folder} has no tokenizer. Copy in the source's tokenizer files.")
    if {"vision_config", "img_processor"} & config.keys():
        adopt_processor_template(tokenizer, Path(folder))
    return tokenizer


def decoded_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """An embedding may have more rows than there are tokens. Tokenizers written in Python raise on those."""
    size = math.inf if tokenizer.is_fast else len(tokenizer)
    return tokenizer.decode([token for token in ids if token < size])


def stop_ids(checkpoint: Checkpoint, tokenizer: Any) -> frozenset[int]:
    """Every id that ends a reply: those that a config or the tokenizer names, and the template's turn end."""
    return frozenset(_all_stop_ids(checkpoint) + eos_ids({EOS_KEY: tokenizer.eos_token_id}))


def with_stop_ids(config: Config, checkpoint: Checkpoint) -> Config:
    """The config, with every other stop id added. Some runtimes read only the config."""
    own = eos_ids(config)
    every = list(dict.fromkeys(own + eos_ids(config.get("text_config")) + _all_stop_ids(checkpoint)))
    return config if every == own else config | {EOS_KEY: every if len(every) > 1 else every[0]}


def hidden_stop_ids(checkpoint: Checkpoint) -> list[int]:
    """The stop ids that the generation config must gain. For mlx-lm, its list hides the config's."""
    named = eos_ids(checkpoint.json(GENERATION_CONFIG))
    if not named or not (hidden := [token for token in _all_stop_ids(checkpoint) if token not in named]):
        return []
    eos = _special_tokens(checkpoint).get(_eos_token(checkpoint))
    return [token for token in hidden if token != eos]


def stop_id_notes(checkpoint: Checkpoint) -> list[str]:
    ends = unlisted_turn_end(checkpoint)
    return [
        f"The chat template ends a turn with {text[:40]!r}, which no file lists. "
        f"It becomes the stop id {token}."
        for text, token in ends.items()
    ] + [
        f"generation_config.json gains the stop id {token}, which config.json names."
        for token in hidden_stop_ids(checkpoint)
        if token not in ends.values()
    ]


def unlisted_turn_end(checkpoint: Checkpoint) -> dict[str, int]:
    """The token with which the template closes a reply, and its id, if no file makes it a stop."""
    template = in_use(stored_templates(checkpoint), PROCESSOR_PLACES).get(DEFAULT)
    if template is None or not isinstance(template.text, str):
        return {}
    special, listed = _special_tokens(checkpoint), listed_stop_ids(checkpoint)
    stops = [_eos_token(checkpoint), *(text for text, token in special.items() if token in listed)]
    end = turn_end(template.text, special, stops)
    return {end: special[end]} if end else {}


def listed_stop_ids(checkpoint: Checkpoint) -> list[int]:
    config = checkpoint.config
    sections = (config, config.get("text_config"), checkpoint.json(GENERATION_CONFIG))
    return [token for section in sections for token in eos_ids(section)]


def _all_stop_ids(checkpoint: Checkpoint) -> list[int]:
    return list(dict.fromkeys([*listed_stop_ids(checkpoint), *unlisted_turn_end(checkpoint).values()]))


def _eos_token(checkpoint: Checkpoint) -> str:
    named = checkpoint.json(TOKENIZER_CONFIG).get("eos_token")
    return str(named.get("content") if isinstance(named, dict) else named)


def _special_tokens(checkpoint: Checkpoint) -> dict[str, int]:
    listed = checkpoint.json(TOKENIZER_CONFIG).get("added_tokens_decoder")
    entries: list[tuple[Any, Any]]
    if listed and isinstance(listed, dict):
        entries = [(int(key), entry) for key, entry in listed.items() if re.fullmatch("[0-9]{1,9}", key)]
    else:
        entries = [(entry.get("id"), entry) for entry in _added_tokens(checkpoint) if isinstance(entry, dict)]
    return {
        str(entry["content"]): token
        for token, entry in entries
        if type(token) is int and isinstance(entry, dict) and entry.get("special") and entry.get("content")
    }


def _added_tokens(checkpoint: Checkpoint) -> list[Any]:
    """They open tokenizer.json. Parsing the vocabulary too would double the time of a small conversion."""
    if TOKENIZER not in checkpoint.source.files:
        return []
    with checkpoint.source.path(TOKENIZER).open(encoding="utf-8", errors="replace") as file:
        head = ""
        while len(head) < MAX_TEXT_BYTES and (more := file.read(max(3 * len(head), 1 << 16))):
            head += more
            if start := re.search(r'"added_tokens"\s*:\s*(?=\[)', head):
                with suppress(ValueError, RecursionError):
                    return json.JSONDecoder().raw_decode(head, start.end())[0]
    return []


def eos_ids(section: Any) -> list[int]:
    named = section.get(EOS_KEY) if isinstance(section, dict) else None
    return [token for token in (named if isinstance(named, list) else [named]) if type(token) is int]
