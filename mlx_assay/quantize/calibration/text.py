"""Calibration text, from a user's file or from the project's own set, as windows of tokens."""

import random
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from mlx_assay.checkpoint.text import JSON_LINES_SUFFIXES, json_lines, read_text
from mlx_assay.disk import user_path
from mlx_assay.errors import InputError
from mlx_assay.log import notice

WINDOW = 512
FEW_TOKENS = 8192
MAX_TOKENS = 131072
_DEFAULT_TEXTS = Path(__file__).parent / "texts"
# Long text is cut up, so that a sample can come from all of it and only that sample is tokenized.
_PASSAGE_CHARACTERS = 4000
_FIXED_DAY = datetime(2025, 1, 1)

Chat = list[dict[str, Any]]
Passage = str | Chat


def read_passages(path: str | Path | None) -> list[Passage]:
    """The passages of a plain or JSONL file. Without a file, those of the default set."""
    if path is None:
        return [passage for file in sorted(_DEFAULT_TEXTS.glob("[!.]*")) for passage in read_passages(file)]
    path = user_path(path)
    text = read_text(path)
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    is_jsonl = path.suffix.lower() in JSON_LINES_SUFFIXES
    passages: list[Passage] = []
    for document in _records(text, path) if is_jsonl else [text]:
        if not isinstance(document, str):
            passages.append(document)
        elif document.strip():
            starts = range(0, len(document), _PASSAGE_CHARACTERS)
            passages += (document[start : start + _PASSAGE_CHARACTERS] for start in starts)
    if not passages:
        raise InputError(f"{path} holds no text. Add some, or leave out --calibration to use the default.")
    return passages


def token_windows(passages: list[Passage], tokenizer: Any, positions: int) -> list[list[int]]:
    """Windows of one length, for a model that has this many positions. Each opens as a prompt would."""
    first = tokenizer.encode("a")[:1]
    opening = first if first == [tokenizer.bos_token_id] else []
    tokens: list[int] = []
    for passage in random.Random(0).sample(passages, len(passages)):
        text = passage if isinstance(passage, str) else _render(passage, tokenizer)
        tokens += tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if len(tokens) > MAX_TOKENS:
            notice(f"Note: calibration uses a sample of {MAX_TOKENS:,} tokens from the text.")
            del tokens[MAX_TOKENS:]
            break
    if len(tokens) < 2:
        raise InputError("The calibration text is under two tokens long. Give a few thousand words.")
    length = min(min(WINDOW, positions) - len(opening), len(tokens))
    starts = range(0, len(tokens) - length + 1, length)
    if len(tokens) < FEW_TOKENS:
        notice(
            f"Warning: the calibration text has only {len(tokens):,} tokens. "
            f"With under {FEW_TOKENS:,}, the default text is likely to give a better model."
        )
    return [opening + tokens[start : start + length] for start in starts]


def _records(text: str, path: Path) -> Iterator[Passage]:
    for number, record in json_lines(text, path, "Write one object a line."):
        match record:
            case {"messages": [_, *_] as messages} if all(map(_is_message, messages)):
                yield list(messages)
            case {"text": str(document)}:
                yield document
            case _:
                raise InputError(
                    f'Line {number} of {path} needs "text", or "messages" that each have a "role" '
                    'and a "content" string.'
                )


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _render(chat: Chat, tokenizer: Any) -> str:
    """In the model's template or, if it has none that takes this chat, as a transcript."""
    if tokenizer.chat_template:
        with suppress(TemplateError, TypeError):
            # Some templates print today's date, which would make the result differ from day to day.
            return tokenizer.apply_chat_template(chat, tokenize=False, strftime_now=_FIXED_DAY.strftime)
    return "".join(f"{message['role']}: {message['content']}\n\n" for message in chat)
