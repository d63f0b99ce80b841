"""What the user asks, before it is tokenized, and the file that `--prompts` takes."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_assay.checkpoint.text import JSON_LINES_SUFFIXES, parse_object, read_text
from mlx_assay.errors import InputError

_JSON_START = re.compile(r'\[$|\[?\s*\{.*"(prompt|messages)"\s*:')
_ADVICE = 'Write each line as "text", {"prompt": "text"} or {"messages": [...]}.'
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Question:
    text: str
    """Of a chat, the last message's."""
    messages: tuple[dict[str, Any], ...] = ()
    place: str = "The prompt"
    """What an error calls it."""

    def chat(self, system: str | None) -> list[dict[str, Any]]:
        """A chat's own system message takes the place of `system`."""
        messages = list(self.messages) or [{"role": "user", "content": self.text}]
        if system is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": system}, *messages]


def read_questions(path: Path) -> list[Question]:
    """Each line that is not blank. The file is JSONL, or one array, if its name or first line says so."""
    # `splitlines` would also cut at separators that a prompt may hold. Joined files each bring their BOM.
    lines = [line.removeprefix("\ufeff").strip() for line in read_text(path).split("\n")]
    placed = [(line, f"Line {number} of {path}") for number, line in enumerate(lines, 1) if line]
    if not placed:
        raise InputError(f"{path} has no prompts. Write one on each line.")
    if any("\0" in line for line in lines):
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    first = placed[0][0]
    if path.suffix.lower() not in JSON_LINES_SUFFIXES and not _JSON_START.match(first):
        return [Question(line, place=place) for line, place in placed]
    if first.startswith("["):
        placed = _items("\n".join(lines), path)
    return [_from_json(line, place) for line, place in placed]


def _items(array: str, path: Path) -> list[tuple[str, str]]:
    """Each as a line of JSONL, with its place."""
    items = parse_object(f'{{"items": {array}}}', str(path), _ADVICE)["items"]
    if not items:
        raise InputError(f"{path} has no prompts. {_ADVICE}")
    return [(json.dumps(item), f"Item {number} of {path}") for number, item in enumerate(items, 1)]


def _from_json(line: str, place: str) -> Question:
    record = parse_object(f'{{"prompt": {line}}}' if line.startswith('"') else line, place, _ADVICE)
    try:
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} escapes half of a character. Mend or remove it.") from error
    match record.get("prompt"), record.get("messages"):
        case None, None:
            raise InputError(f'{place} has neither "prompt" nor "messages". {_ADVICE}')
        case str(text), None if text.strip():
            return Question(text, place=place)
        case str(), None:
            raise InputError(f"{place} has an empty prompt. Give it some text, or remove the line.")
        case _, None:
            raise InputError(f'{place} has a "prompt" that is not text. A chat goes in "messages".')
        case None, messages:
            return _from_messages(messages, place)
    raise InputError(f'{place} has both "prompt" and "messages". Keep one of them.')


def _from_messages(messages: Any, place: str) -> Question:
    form = 'Write it as {"role": "user", "content": "text"}.'
    if not isinstance(messages, list) or not messages:
        raise InputError(f'{place} has "messages" that are not a list of one message or more. {form}')
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("content"), str):
            raise InputError(f'{place}: message {number} has no text as its "content". {form}')
        # Many templates pass over a role that they do not know.
        if message.get("role") not in _ROLES:
            raise InputError(f'{place}: the "role" of message {number} is not one of {", ".join(_ROLES)}.')
    if messages[-1]["role"] == "assistant":
        raise InputError(f"{place} ends with the assistant's turn, so there is nothing to answer. Remove it.")
    return Question(messages[-1]["content"], tuple(messages), place)
