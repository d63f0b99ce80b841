"""The inputs that both models are given."""

import hashlib
import json
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from mlx_assay.checkpoint.text import read_text
from mlx_assay.errors import InputError

SHORT_TOKENS = 96
_BUILT_IN_TOKENS = 384
_USER_WINDOWS, _USER_TOKENS = 8, 512
# Tokenizing takes a hundred times a text's size in memory, so a longer one is sampled first.
_TOKENIZED_CHARACTERS = 2_000_000
_TEXTS = files(__package__) / "texts"


@dataclass(frozen=True, eq=False)
class Probe:
    kind: str
    inputs: dict[str, np.ndarray] = field(repr=False)
    """`input_ids` `[1, tokens]`, and a vision model's other inputs."""
    keep: int = 0
    """Logits are computed for this many of the last positions, or for all if it is 0."""

    @classmethod
    def of(cls, kind: str, ids: Any, keep: int = 0) -> "Probe":
        return cls(kind, {"input_ids": np.array(ids, np.int64)[None]}, keep)

    @property
    def ids(self) -> np.ndarray:
        return self.inputs["input_ids"][0] if "input_ids" in self.inputs else np.zeros(0, np.int64)

    def digest(self) -> str:
        digest = hashlib.sha256(str(self.keep).encode())
        for name, value in sorted(self.inputs.items()):
            digest.update(f"{name}{value.shape}{value.dtype}".encode() + value.tobytes())
        return digest.hexdigest()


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
        return None


def built_in_windows(tokenizer: Any, context: int) -> list[Probe]:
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


def starts(windows: list[Probe]) -> list[Probe]:
    """The first window of each kind."""
    kinds = dict.fromkeys(window.kind for window in windows)
    return [next(window for window in windows if window.kind == kind) for kind in kinds]


def short_probe(windows: list[Probe], context: int) -> Probe:
    """The start of each kind of text, end to end. Every layer is examined on it."""
    share = max(1, min(SHORT_TOKENS, context) // len(starts(windows)))
    return Probe.of("short", np.concatenate([window.ids[:share] for window in starts(windows)]))


def _encode(tokenizer: Any, text: str, **options: bool) -> list[int]:
    return tokenizer(text, verbose=False, **options)["input_ids"]


def _cut(kind: str, ids: list[int], length: int) -> list[Probe]:
    return [Probe.of(kind, ids[start : start + length]) for start in range(0, len(ids) - 1, length)]
