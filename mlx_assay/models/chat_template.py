"""Let a vision model's tokenizer write plain chats, as a text model's does."""

from pathlib import Path
from typing import Any

from mlx_assay.checkpoint.text import read_json

_STRINGS_TO_PARTS = (
    "{% set chat = namespace(turns=[]) %}{% for turn in messages %}"
    "{% set chat.turns = chat.turns + [dict(turn, content=[{'type': 'text', 'text': turn.content}])"
    " if turn.content is string else turn] %}"
    "{% endfor %}{% set messages = chat.turns %}\n"
)
_WORDS = "a plain message"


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
    from jinja2 import TemplateError

    try:
        return tokenizer.apply_chat_template([{"role": "user", "content": _WORDS}], tokenize=False)
    except (TemplateError, TypeError):
        return ""
