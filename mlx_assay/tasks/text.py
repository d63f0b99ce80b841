"""What a language model is tested on: windows of the built-in texts, or of the user's own."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from mlx_assay.checkpoint.text import read_text
from mlx_assay.errors import InputError
from mlx_assay.log import logger
from mlx_assay.tasks.probes import Probe

SHORT_TOKENS = 96
_BUILT_IN_TOKENS = 384
_USER_WINDOWS, _USER_TOKENS = 8, 512
# Tokenizing takes a hundred times a text's size in memory, so a longer one is sampled first.
_TOKENIZED_CHARACTERS = 2_000_000
_TEXTS = files(__package__) / "texts"


def conversation() -> list[dict[str, str]]:
    return json.loads((_TEXTS / "chat.json").read_text(encoding="utf-8"))


def plain_texts() -> dict[str, str]:
    kinds = ("prose", "code", "multilingual")
    return {kind: (_TEXTS / f"{kind}.txt").read_text(encoding="utf-8") for kind in kinds}


def chat_text(tokenizer: Any, messages: list[dict[str, str]], *, prompt: bool = False) -> str | None:
    """None if there is no template, or it refuses these messages."""
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    except Exception:  # A template is a program, and may raise anything.
        logger.debug("The chat template raised:", exc_info=True)
        return None


def text_windows(tokenizer: Any, vocabulary: int, context: int, text: Path | None) -> list[Probe]:
    """The windows on which the loss is measured. `vocabulary` is 0 if the model's size is unknown."""
    if tokenizer is None and (text or not vocabulary):
        raise InputError(
            "The source has no tokenizer, so no text can be measured. Copy in its tokenizer files."
        )
    if tokenizer is None:
        return random_windows(vocabulary, context)
    windows = user_windows(tokenizer, text, context) if text else built_in_windows(tokenizer, context)
    if vocabulary and (highest := max(window.ids.max() for window in windows)) >= vocabulary:
        raise InputError(
            f"The source's tokenizer gives the id {highest}, and its model has {vocabulary} tokens. "
            "Check that they belong together."
        )
    return windows


def built_in_windows(tokenizer: Any, context: int) -> list[Probe]:
    """384 tokens each of prose, code, text in other languages and chat."""
    ids = {kind: _encode(tokenizer, text) for kind, text in plain_texts().items()}
    if chat := chat_text(tokenizer, conversation()):
        ids["chat"] = _encode(tokenizer, chat, add_special_tokens=False)
    else:
        turns = (f"{message['role'].title()}: {message['content']}" for message in conversation())
        ids["chat"] = _encode(tokenizer, "\n\n".join(turns))
    return [probe for kind in ids for probe in _cut(kind, ids[kind][:_BUILT_IN_TOKENS], context)]


def random_windows(vocabulary: int, context: int) -> list[Probe]:
    ids = np.random.default_rng(0).integers(vocabulary, size=4 * _BUILT_IN_TOKENS).tolist()
    return _cut("random ids", ids, min(context, _BUILT_IN_TOKENS))


def user_windows(tokenizer: Any, path: Path, context: int) -> list[Probe]:
    """Eight windows of 512 tokens, spread evenly over the text. A shorter text is taken whole."""
    text = read_text(path)
    if len(text) > _TOKENIZED_CHARACTERS:
        step, piece = len(text) // _USER_WINDOWS, _TOKENIZED_CHARACTERS // _USER_WINDOWS
        text = "".join(text[index * step : index * step + piece] for index in range(_USER_WINDOWS))
    ids, length = _encode(tokenizer, text), min(_USER_TOKENS, context)
    if not text.strip() or len(ids) < 2:
        raise InputError(f"{path} has too little text to measure. Give a few hundred words or more.")
    if len(ids) < _USER_WINDOWS * length:
        return _cut("text", ids, length)
    step = len(ids) // _USER_WINDOWS
    return [Probe.of("text", ids[index * step : index * step + length]) for index in range(_USER_WINDOWS)]


def _starts(windows: list[Probe]) -> list[Probe]:
    """The first window of each kind."""
    kinds = dict.fromkeys(window.kind for window in windows)
    return [next(window for window in windows if window.kind == kind) for kind in kinds]


def short_probe(windows: list[Probe], context: int) -> Probe:
    """The first tokens of each kind of text, joined. Each layer's error is measured on this probe."""
    share = max(1, min(SHORT_TOKENS, context) // len(_starts(windows)))
    return Probe.of("short", np.concatenate([window.ids[:share] for window in _starts(windows)]))


def _encode(tokenizer: Any, text: str, **options: bool) -> list[int]:
    return tokenizer(text, verbose=False, **options)["input_ids"]


def _cut(kind: str, ids: list[int], length: int) -> list[Probe]:
    return [Probe.of(kind, ids[start : start + length]) for start in range(0, len(ids) - 1, length)]
