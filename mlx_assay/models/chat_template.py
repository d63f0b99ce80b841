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
    from jinja2 import TemplateError

    if (path := folder / "chat_template.json").is_file():
        tokenizer.chat_template = read_json(path).get("chat_template") or tokenizer.chat_template
    if not isinstance(tokenizer.chat_template, str):
        return
    try:
        takes_strings = _WORDS in tokenizer.apply_chat_template(
            [{"role": "user", "content": _WORDS}], tokenize=False
        )
    except (TemplateError, TypeError):
        takes_strings = False
    if not takes_strings:
        tokenizer.chat_template = _STRINGS_TO_PARTS + tokenizer.chat_template
