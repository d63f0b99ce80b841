"""Choose the probes for a source, and fetch the reference's results for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_assay.checkpoint.config import text_section
from mlx_assay.errors import InputError
from mlx_assay.models.load import load_tokenizer
from mlx_assay.verify import probes
from mlx_assay.verify.expected import Arrays, Expected, ReferenceCache, Request
from mlx_assay.verify.lengths import context_length, length_probes
from mlx_assay.verify.probes import Probe
from mlx_assay.verify.report import Check
from mlx_assay.verify.subject import Subject

_QUESTION = "Describe the shapes in this picture, and their colours, from left to right."
_CAPTIONS = "a red circle, a blue square and a green triangle\na photo of a cat\nthree shapes\na page of text"
_IMAGE_POSITIONS = 16
_PROMPT_TOKENS = 12
# Each greedy token is a pass through the weights, so a larger model gets fewer.
_GREEDY_WEIGHTS, _MOST_GREEDY = 1_200_000_000, 16


@dataclass(frozen=True)
class Ask:
    """What the user chose."""

    text: Path | None = None
    image: Path | None = None
    long: bool = False
    stream: bool = False
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Trial:
    expected: Expected
    tokenizer: Any
    windows: list[Probe]
    """The text on which the loss is measured."""
    exact: list[Probe]
    """Those on which the arithmetic is checked. Each layer is measured on the first, and an image is last."""
    wanted: dict[Probe, Arrays]
    greedy: list[tuple[Probe, list[int]]]
    """Prompts, each with the reference's continuation."""
    checks: list[Check]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids) if self.tokenizer is not None else "".join(f"[{i}]" for i in ids)


def prepare(subject: Subject, cache: ReferenceCache, ask: Ask) -> Trial:
    source, family = subject.source.checkpoint, subject.source.family
    predicts = subject.predicts_tokens
    if ask.image and (not family.image_inputs or subject.lost_sight):
        raise InputError("This model takes no images. Leave out --image.")
    if ask.text and not predicts:
        raise InputError("This model predicts no text. Leave out --text.")
    tokenizer = None
    if source.has_tokenizer:
        tokenizer = load_tokenizer(source.folder(), trust_remote_code=ask.trust_remote_code)

    windows: list[Probe] = []
    exact: list[Probe] = []
    checks: list[Check] = []
    if predicts:
        context = context_length(subject.source.config)
        windows = _windows(subject, tokenizer, context, ask.text)
        short = probes.short_probe(windows, context)
        configs = subject.source.config, subject.folder.config
        others, checks = length_probes(*configs, short, windows, subject.weight_count, long=ask.long)
        exact = [short, *others]
        if tokenizer is None:
            detail = "The source has no tokenizer, so random ids stood in for text."
            checks.append(Check(name="token ids", status="warning", detail=detail))
    if subject.lost_sight:
        detail = "The folder lacks the source's vision tower, and takes text only."
        checks.append(Check(name="image", status="warning", detail=detail))
    elif family.image_inputs:
        from mlx_assay.models.vision.images import open_image
        from mlx_assay.models.vision.picture import default_picture

        picture = open_image(ask.image) if ask.image else default_picture()
        inputs = family.image_inputs(source, _QUESTION if predicts else _CAPTIONS, [picture])
        exact.append(Probe("image", inputs, _IMAGE_POSITIONS if predicts else 0))

    steps = _MOST_GREEDY if ask.long else min(_MOST_GREEDY, max(2, _GREEDY_WEIGHTS // subject.weight_count))
    steps = 1 if ask.stream else min(steps, len(exact[0].ids) // 2)
    prompts = [Probe.of(w.kind, w.ids[: min(_PROMPT_TOKENS, len(exact[0].ids) // 2)]) for w in windows[:1]]
    requests = [Request(probe, blocks=probe is exact[0]) for probe in (*exact, *windows)]
    expected = Expected(source, cache, ask.trust_remote_code)
    results = expected.get([*requests, *(Request(prompt, greedy=steps) for prompt in prompts)])
    wanted = dict(zip((*exact, *windows), results, strict=False))
    greedy = [
        (prompt, result["ids"].tolist())
        for prompt, result in zip(prompts, results[len(requests) :], strict=True)
    ]
    return Trial(expected, tokenizer, windows, exact, wanted, greedy, checks)


def _windows(subject: Subject, tokenizer: Any, context: int, text: Path | None) -> list[Probe]:
    rows = subject.source.weights[subject.embedding].shape[0] if subject.embedding else 0
    vocabulary: int = text_section(subject.source.config).get("vocab_size") or rows
    if tokenizer is None and (text or not vocabulary):
        raise InputError(
            "The source has no tokenizer, so no text can be measured. Copy in its tokenizer files."
        )
    if tokenizer is None:
        return probes.random_windows(vocabulary, context)
    windows = (
        probes.user_windows(tokenizer, text, context) if text else probes.built_in_windows(tokenizer, context)
    )
    if vocabulary and (highest := max(window.ids.max() for window in windows)) >= vocabulary:
        raise InputError(
            f"The source's tokenizer gives the id {highest}, and its model has {vocabulary} tokens. "
            "Check that they belong together."
        )
    return windows
