"""The texts that a setting is chosen on, and the others that confirm it."""

from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from mlx_assay.checkpoint.text import read_text
from mlx_assay.errors import InputError
from mlx_assay.log import notice

FEWEST_TOKENS, MOST_TOKENS = 512, 131072
"""In a shorter text, too many of the tokens that are attended to are still floats."""
_SHORTEST_CONTEXT = 128
# The texts of a set are read as one batch, whose float cache is held three times.
_TEXTS, _BATCH_TOKENS = 4, 16384
# Tokenizing takes a hundred times a text's size in memory, so no more is read than tokens this long need.
_CHARACTERS = 10

# None of these is a text that `verify` scores.
_OWN = files("mlx_assay.quantize.kv.profile") / "texts"
_CALIBRATION = files("mlx_assay.quantize.calibration") / "texts"


class Passage(NamedTuple):
    name: str
    ids: list[int]


def check_tokens(tokens: int) -> None:
    if tokens < FEWEST_TOKENS:
        raise InputError(
            f"--tokens cannot be {tokens}: so short a text leaves most of the cache in floats, and hides its "
            f"loss. The shortest that works is --tokens {FEWEST_TOKENS}."
        )
    if tokens > MOST_TOKENS:
        raise InputError(f"--tokens cannot be {tokens}. Give from {FEWEST_TOKENS} to {MOST_TOKENS:,}.")


def samples(tokenizer: Any, tokens: int, trained: int, text: Path | None) -> list[list[Passage]]:
    """The set to choose on and the set to confirm on, all of one length, and with no passage in both.

    Stretches of the user's text take turns between the sets. Built-in texts fill the places that are left.
    """
    if trained < _SHORTEST_CONTEXT:
        raise InputError(f"This model reads {trained} tokens at most, too few for its cache to be quantized.")
    tokens = min(tokens, trained)
    built_in = [_in_turn(tokenizer, texts, tokens) for texts in _built_in_texts()]
    length = min(len(sample.ids) for each in built_in for sample in each)
    opening, own = _opening(tokenizer), list[int]()
    if text is not None:
        whole = read_text(text)[: 2 * _TEXTS * _CHARACTERS * tokens]
        own = tokenizer.encode(whole, add_special_tokens=False, verbose=False) if whole.strip() else []
        if len(opening) + len(own) < (fewest := min(FEWEST_TOKENS, trained)):
            raise InputError(
                f"{text} has {len(own):,} tokens, too few to measure. The shortest text that works has "
                f"{fewest}, which is about 400 words."
            )
        length = min(tokens, len(opening) + max(min(length - len(opening), len(own)), len(own) // 2))
    if length < tokens:
        notice(f"Note: there is text to measure only {length:,} tokens. Give a longer one with --text.")
    step, rows = length - len(opening), max(1, min(_TEXTS, _BATCH_TOKENS // length))
    stretches = [
        Passage(f"own text {index + 1}", opening + own[index * step : (index + 1) * step])
        for index in range(len(own) // step)
    ]
    return [
        [*stretches[turn::2], *(Passage(name, ids[:length]) for name, ids in each if len(ids) >= length)][
            :rows
        ]
        for turn, each in enumerate(built_in)
    ]


def _built_in_texts() -> list[dict[str, str]]:
    """Those that are full of names and numbers lose the most, since a model copies them from its cache."""
    texts = {
        file.name.removesuffix(".txt"): file.read_text(encoding="utf-8")
        for folder in (_OWN, _CALIBRATION)
        for file in folder.iterdir()
    }
    prose = texts["prose"]
    middle = prose.index("\n\n", len(prose) // 2)
    return [
        {name: texts[name] for name in ("history", "code", "languages")} | {"prose": prose[:middle]},
        {name: texts[name] for name in ("articles", "terms", "program", "manual")} | {"": prose[middle:]},
    ]


def _in_turn(tokenizer: Any, texts: dict[str, str], tokens: int) -> list[Passage]:
    """Each text, followed by the others as far as is needed."""
    parts = list(texts.values())
    return [
        Passage(name, tokenizer.encode("\n\n".join(parts[at:] + parts[:at]), verbose=False)[:tokens])
        for at, name in enumerate(list(texts)[:_TEXTS])
    ]


def _opening(tokenizer: Any) -> list[int]:
    """The beginning-of-text token, if the tokenizer adds one."""
    first = tokenizer.encode("a")[:1]
    return first if first != tokenizer.encode("a", add_special_tokens=False)[:1] else []
