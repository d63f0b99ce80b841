"""Training examples from text or JSONL, and the batches of each step."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_assay.adapters.tokens import token_ids
from mlx_assay.checkpoint.text import JSON_LINES_SUFFIXES, Config, json_lines, read_text
from mlx_assay.errors import InputError
from mlx_assay.log import notice

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 200
_FORMS = 'Write {"text": ...}, {"messages": [...]} or {"prompt": ..., "completion": ...} on each line.'


class Example(NamedTuple):
    ids: tuple[int, ...]
    first_target: int
    """The position of the first token that is learnt."""


class Encoder(NamedTuple):
    tokenizer: Any
    max_length: int
    mask_prompt: bool

    def read(self, path: Path) -> list[Example]:
        text = read_text(path)
        if not text or text.isspace():
            raise InputError(f"{path} is empty. Give a text or JSONL file.")
        if path.suffix.lower() in (".csv", ".tsv", ".parquet"):
            raise InputError(f"{path} is a table, and only text and JSONL are read. {_FORMS}")
        # Each id is one object, so that a token takes 8 bytes and not 40.
        shared: dict[int, int] = {}

        def compact(example: Example) -> Example:
            ids = example.ids[: self.max_length]
            return example._replace(ids=tuple(map(shared.setdefault, ids, ids)))

        if path.suffix.lower() not in JSON_LINES_SUFFIXES and not text.lstrip().startswith('{"'):
            return list(map(compact, self._windows(text)))
        examples, cut = [], []
        for number, row in json_lines(text, path, _FORMS):
            for example in self._examples(row, f"Line {number} of {path}"):
                if len(example.ids) > self.max_length:
                    cut.append(number)
                examples.append(compact(example))
        if cut:
            notice(f"Note: {len(cut)} chats in {path} are cut at {self.max_length} tokens (line {cut[0]}).")
        return examples

    def _examples(self, row: Config, where: str) -> Iterable[Example]:
        match row:
            case {"messages": [_, *_] as messages}:
                return [self._chat(messages, row.get("tools"), where)]
            case {"prompt": str(prompt), "completion": str(completion)} if completion:
                if not self.tokenizer.chat_template:
                    start = self._start(token_ids(self.tokenizer, prompt))
                    return [self._masked(self._start(self._encode(prompt + completion)), start, where)]
                turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
                return [self._chat(turns, row.get("tools"), where)]
            case {"text": str(text)} if text.strip():
                return self._windows(text)
        raise InputError(f"{where} holds no text to train on. {_FORMS}")

    def _encode(self, text: str) -> Iterator[int]:
        last, end = None, self.tokenizer.eos_token_id
        for last in token_ids(self.tokenizer, text):
            yield last
        if end is not None and last != end:
            yield end

    def _start(self, ids: Iterator[int]) -> list[int]:
        """The first tokens: as many as an example holds, and one more to show that it was cut."""
        return list(islice(ids, self.max_length + 1))

    def _windows(self, text: str) -> Iterator[Example]:
        """Neighbours share a token, so that every token but the first is learnt once."""
        ids = self._encode(text)
        window = tuple(islice(ids, 1))
        while len(window := (*window[-1:], *islice(ids, self.max_length - 1))) > 1:
            yield Example(window, 1)

    def _chat(self, messages: Sequence[Any], tools: Any, where: str) -> Example:
        from jinja2 import TemplateError

        for index, message in enumerate(messages, 1):
            match message:
                case {"role": "system" | "developer" | "user" | "assistant" | "tool", "content": str()}:
                    pass
                case {"role": "assistant", "tool_calls": list()}:
                    pass
                case _:
                    raise InputError(
                        f'{where}: message {index} needs a "role" (system, user, assistant or tool) '
                        'and a "content" that is text.'
                    )
        if not self.tokenizer.chat_template:
            raise InputError(f'{where} is a chat, and the model has no chat template. Give {{"text": ...}}.')
        if self.mask_prompt and (len(messages) < 2 or messages[-1]["role"] != "assistant"):
            raise InputError(f"{where} must end with the assistant's reply to a message, for --mask-prompt.")

        def encode(turns: Sequence[Any], **settings: bool) -> list[int]:
            text = self.tokenizer.apply_chat_template(turns, tools=tools, tokenize=False, **settings)
            return self._start(token_ids(self.tokenizer, text, add_special_tokens=False))

        try:
            prompt = encode(messages[:-1], add_generation_prompt=True) if self.mask_prompt else []
            return self._masked(encode(messages), prompt, where)
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{where} does not fit the model's chat template: {error}") from error

    def _masked(self, ids: list[int], prompt: list[int], where: str) -> Example:
        # The prompt's last token may have joined the reply's first, so only the shared start is masked.
        shared = next((i for i, (a, b) in enumerate(zip(ids, prompt, strict=False)) if a != b), len(prompt))
        first_target = max(1, shared if self.mask_prompt else 0)
        if first_target >= min(len(ids), self.max_length):
            raise InputError(
                f"{where} has nothing to learn in its first {self.max_length} tokens. Raise --max-length."
            )
        return Example(tuple(ids), first_target)


def read_splits(data: Path, validation: Path | None, encoder: Encoder) -> tuple[list[Example], list[Example]]:
    """`data` is a file, or a folder with mlx-lm's train.jsonl and perhaps valid.jsonl."""
    if data.is_dir():
        if validation is None and (data / "valid.jsonl").is_file():
            validation = data / "valid.jsonl"
        data = data / "train.jsonl"
    examples = encoder.read(data)
    if validation:
        held_out = encoder.read(validation)
    else:
        distinct = list(dict.fromkeys(examples))
        count = min(_MOST_HELD_OUT, max(1, round(_HELD_OUT_SHARE * len(distinct))))
        held_out = [distinct[index] for index in np.random.default_rng(0).permutation(len(distinct))[:count]]
        # An example that occurs twice must not be on both sides.
        hidden = set(held_out)
        examples = [example for example in examples if example not in hidden]
    if not examples or not held_out:
        raise InputError(
            f"{data} is too short to train and validate on. Add examples, or lower --max-length."
        )
    return examples, held_out


def examples_sha256(examples: Iterable[Example]) -> str:
    digest = hashlib.sha256()
    for ids, first_target in examples:
        digest.update(np.array((len(ids), first_target, *ids), "<u4").data)
    return digest.hexdigest()


def batch_at(examples: Sequence[Example], step: int, size: int, seed: int) -> list[Example]:
    """The examples of a step, from 0. It depends on no earlier call, so a resumed run sees the same ones."""
    positions = [divmod(position, len(examples)) for position in range(step * size, (step + 1) * size)]
    orders = {
        epoch: np.random.default_rng([seed, epoch]).permutation(len(examples)) for epoch, _ in positions
    }
    return [examples[orders[epoch][index]] for epoch, index in positions]


def padded(batch: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
    """Ids `[batch, longest]`, and the first and last learnt position of each row, `[batch, 2]`."""
    ids = np.zeros((len(batch), max(len(example.ids) for example in batch)), np.int32)
    for row, example in zip(ids, batch, strict=True):
        row[: len(example.ids)] = example.ids
    return ids, np.array([(example.first_target, len(example.ids) - 1) for example in batch])
