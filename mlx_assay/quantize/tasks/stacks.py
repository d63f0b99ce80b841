"""Calibrate an embedding model, a reranker or Whisper: its lists of blocks, and the examples for each."""

import random
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.formats.sentence import SentenceSteps
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.quantize.calibration.replay import BATCH_TOKENS, Batch, Replay
from mlx_assay.quantize.calibration.target import Target
from mlx_assay.quantize.calibration.text import MAX_TOKENS, read_passages
from mlx_assay.quantize.fisher import Ends, HeadFisher
from mlx_assay.quantize.tasks.output_fisher import OutputFisher
from mlx_assay.reference.model import Reference
from mlx_assay.tasks.speech import RATE, features_of, read_audio, read_clips, window_samples
from mlx_assay.tasks.task import task_named

_CLIPS = Path(__file__).parent / "clips"
_PASSAGE_CHARACTERS = (150, 300, 300, 600, 1500)
_OPENINGS = ("", "", "", "what is ", "how do ", "why does ", "When was ", "Who ")
_FEW_TEXTS = 64
_FEWEST_CLIPS = 4


class Stack(NamedTuple):
    """A list of blocks that is calibrated in one go."""

    name: str
    examples: list[Batch]
    targets: Sequence[Target]
    ends_of: Callable[[Replay, int], Ends]

    @property
    def tokens(self) -> int:
        """How many states pass through each block."""
        return sum(
            batch["input_features"].shape[-1] // 2
            if "input_features" in batch
            else batch["input_ids"].numel()
            for batch in self.examples
        )


def task_stacks(
    task: str,
    source: Checkpoint,
    reference: Reference,
    targets: Sequence[Target],
    given: Path | None,
    most_tokens: int | None,
) -> Iterator[Stack]:
    """`reference.blocks` are each stack's own while it is the last that was yielded."""
    task_named(task).require_extra()
    if not source.has_tokenizer:
        raise InputError(
            "Calibration and budgets need the model's tokenizer. Copy it in, or use --bits alone."
        )
    if task != "speech":
        batches = _text_batches(source, given, most_tokens or MAX_TOKENS, reranks=task == "reranking")
        yield Stack("blocks", batches, targets, OutputFisher)
        return
    heard, spoken = _speech_batches(source, reference, given, most_tokens)
    halves: dict[str, Any] = {"encoder": (heard, OutputFisher), "decoder": (spoken, HeadFisher)}
    for name, (batches, ends_of) in halves.items():
        reference.blocks = list(reference.model.get_submodule(f"model.{name}.layers"))
        yield Stack(name, batches, [target for target in targets if target.name.startswith(name)], ends_of)


def _text_batches(source: Checkpoint, given: Path | None, most_tokens: int, *, reranks: bool) -> list[Batch]:
    """Texts of nearly one length share a batch, so that little of it is padding."""
    from mlx_assay.models.retrieval.pytorch import text_reader

    read, steps, chance = text_reader(source), SentenceSteps.of(source.config), random.Random(0)
    passages = _passages(given, chance)
    if len(passages) < _FEW_TEXTS:
        notice(
            "Warning: the calibration text is short, so the default text is likely to give a better model."
        )
    items: list[tuple[Any, str]] = []
    for passage, following in zip(passages, [*passages[1:], passages[0]], strict=True):
        query = _query_for(passage, chance)
        if reranks:
            items += [((query, text), steps.default_prompt) for text in (passage, following)]
        else:
            items += [(query, steps.prompt_for("query")), (passage, steps.prompt_for("document"))]
    chance.shuffle(items)
    sized, total = [], 0
    for text, prompt in items:
        sized.append((prompt, read([text], prompt)["input_ids"].size, text))
        if (total := total + sized[-1][1]) >= most_tokens:
            break
    groups: list[tuple[str, list[Any]]] = []
    for prompt, length, text in sorted(sized):
        if not groups or groups[-1][0] != prompt or (len(groups[-1][1]) + 1) * length > BATCH_TOKENS:
            groups.append((prompt, []))
        groups[-1][1].append(text)
    # Gradients may be taken on the first few alone.
    chance.shuffle(groups)
    return [
        {key: torch.tensor(value) for key, value in read(texts, prompt).items()} for prompt, texts in groups
    ]


def _passages(given: Path | None, chance: random.Random) -> list[str]:
    """Runs of whole sentences, of several lengths."""
    passages: list[str] = []
    documents = read_passages(given)
    for document in chance.sample(documents, len(documents)):
        text = document if isinstance(document, str) else "\n".join(turn["content"] for turn in document)
        room = 0
        for part in re.split(r"(?<=[.!?。！？])\s+|\n\s*\n", text):
            for sentence in textwrap.wrap(part, _PASSAGE_CHARACTERS[-1], replace_whitespace=False):
                if len(sentence) > room:
                    passages.append("")
                    room = chance.choice(_PASSAGE_CHARACTERS) // 2 + len(sentence)
                passages[-1], room = f"{passages[-1]} {sentence}".strip(), room - len(sentence)
        if sum(map(len, passages)) > 4 * MAX_TOKENS:
            break
    if not passages:
        raise InputError(f"{given} holds no text. Add some, or leave out --calibration to use the default.")
    return passages


def _query_for(passage: str, chance: random.Random) -> str:
    """A few of its words in their order, as someone who looks for it might type them."""
    words = [word.strip(".,;:!?\"'()")[:24] for word in passage.split()]
    start = chance.randrange(max(1, len(words) - 6))
    kept = [word for word in words[start : start + chance.randint(4, 12)] if chance.random() < 0.8]
    opening = chance.choice(_OPENINGS)
    return opening + " ".join(kept or words[:1]) + "?" * opening[:1].isupper()


def _speech_batches(
    source: Checkpoint, reference: Reference, given: Path | None, most_tokens: int | None
) -> tuple[list[Batch], list[Batch]]:
    """For the encoder and for the decoder, each with the source's own transcripts."""
    window, device = window_samples(source), reference.device
    clips = [clip.samples for clip in read_clips(given, window)] if given else _built_in_speech(window)
    if most_tokens:
        clips = clips[: max(_FEWEST_CLIPS, most_tokens * 320 // window)]
    features = [torch.tensor(each, device=device) for each in features_of(source, clips)]

    def transcribed(heard: torch.Tensor) -> Batch:
        audio = reference.model.model.encoder(heard).last_hidden_state
        prompt, written = reference.model.transcriber.transcript(audio)
        return {"input_ids": torch.tensor([prompt + written], device=device), "audio": audio}

    spoken = reference.run([partial(transcribed, each) for each in features])
    heard = [
        {"input_ids": said["input_ids"], "input_features": x}
        for said, x in zip(spoken, features, strict=True)
    ]
    return heard, spoken


def _built_in_speech(window: int) -> list[np.ndarray]:
    """Each clip whole, and then a part of each: most recordings end before their last window does."""
    clips = [read_audio(file)[:window] for file in sorted(_CLIPS.glob("[!.]*.mp3"))]
    chance = random.Random(0)
    parts = [clip[chance.randrange(len(clip) // 2) :][: chance.randint(4, 14) * RATE] for clip in clips]
    return [clip for pair in zip(clips, reversed(parts), strict=True) for clip in pair]
