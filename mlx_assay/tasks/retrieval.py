"""The texts that an embedding model or a reranker is tried on, and the loss of its vectors or scores."""

import json
import re
import textwrap
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_assay.checkpoint.formats.sentence import SentenceSteps
from mlx_assay.checkpoint.text import read_text
from mlx_assay.errors import InputError

_BUILT_IN = Path(__file__).parent / "texts" / "retrieval.json"
_BATCH, _NEIGHBOURS, _CANDIDATES = 6, 10, 4
_PASSAGE_CHARACTERS, _MOST_PASSAGES, _QUERY_WORDS = 600, 192, 8
# Past the windows of ModernBERT and EmbeddingGemma, and past the truncation of any BERT.
_LONG_TOKENS, _LONGEST_TOKENS = 576, 8448


class QueryAndPassage(NamedTuple):
    kind: str
    query: str
    passage: str


class TextBatch(NamedTuple):
    """Texts that are padded to one length and run together."""

    kind: str
    texts: list[str]
    prompt: str
    query: str | None = None
    """For a reranker, which scores each text against it."""


class Compared(NamedTuple):
    losses: np.ndarray
    """For each text or pair, in the order of the batches."""
    ranks: np.ndarray
    """For each, how many texts the model puts before the source's first choice."""
    figures: dict[str, float]


def read_examples(path: Path | None) -> list[QueryAndPassage]:
    """A user's text is cut into passages, each with its own first words as the query."""
    if path is None:
        return [QueryAndPassage(*entry) for entry in json.loads(_BUILT_IN.read_text(encoding="utf-8"))]
    most = _MOST_PASSAGES * _PASSAGE_CHARACTERS
    lines = re.split(r"[\r\n]+", read_text(path)[:most])
    passages = [part for line in lines for part in textwrap.wrap(line, _PASSAGE_CHARACTERS)][:_MOST_PASSAGES]
    if len(passages) < _CANDIDATES:
        raise InputError(f"{path} has too little text to rank. Give at least {_CANDIDATES} lines.")
    return [QueryAndPassage("text", " ".join(text.split()[:_QUERY_WORDS])[:80], text) for text in passages]


def loss_batches(
    examples: Sequence[QueryAndPassage], steps: SentenceSteps, *, reranks: bool
) -> list[TextBatch]:
    """A reranker gets each query with its passage and those after it, which are on nearby topics."""
    if reranks:
        passages = [example.passage for example in examples] * 2
        return [
            TextBatch(kind, passages[at : at + _CANDIDATES], steps.default_prompt, query)
            for at, (kind, query, _) in enumerate(examples)
        ]
    batches = []
    for kind, group in groupby(examples, lambda example: example.kind):
        _, queries, passages = map(list, zip(*group, strict=True))
        for role, texts in (("query", queries), ("document", passages)):
            runs = (texts[at : at + _BATCH] for at in range(0, len(texts), _BATCH))
            batches += [TextBatch(kind, run, steps.prompt_for(role)) for run in runs]
    return batches


def exact_batches(steps: SentenceSteps, tokenizer: Any, *, reranks: bool, long: bool) -> list[TextBatch]:
    """A text alone, texts that need padding, and one that reaches past a window or the truncation."""
    examples = read_examples(None)
    whole = " ".join(example.passage for example in examples if example.kind == "prose")
    tokens = min(steps.max_tokens + 32, _LONGEST_TOKENS if long else _LONG_TOKENS)
    share = tokens / len(tokenizer.encode(whole, verbose=False))
    lengthy = (f"{whole} " * (int(share) + 1))[: int(1.1 * share * len(whole))]
    mixed = [text for example in examples[::11] for text in (example.query, example.passage)][1:6]
    query = examples[0].query if reranks else None
    asking, telling = (
        steps.default_prompt if reranks else steps.prompt_for(x) for x in ("query", "document")
    )
    return [
        TextBatch("short", [examples[0].passage], asking, query),
        TextBatch("padded", [*mixed, examples[-6].passage], telling, query),
        TextBatch("lengthy", [lengthy, examples[1].query], telling, query),
    ]


def compare_vectors(got: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> Compared:
    """Each batch is `[texts, width]`. The loss is one less the cosine."""
    ours, theirs = (_unit(np.concatenate(batches).astype(np.float64)) for batches in (got, wanted))
    # This form keeps a tiny distance exact.
    distances = np.square(ours - theirs).sum(1) / 2
    near, right = (np.argsort(3 * np.eye(len(x)) - x @ x.T, axis=1, kind="stable") for x in (ours, theirs))
    count = min(_NEIGHBOURS, len(ours) - 1)
    kept = (near[:, :count, None] == right[:, None, :count]).any(2).mean()
    figures = {
        "cosine_mean": 1 - distances.mean(),
        "cosine_worst": 1 - distances.max(),
        "neighbours_kept": kept,
    }
    return Compared(distances, (near == right[:, :1]).argmax(1), figures)


def compare_scores(got: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> Compared:
    """Each batch is one query's scores. The loss is the squared error over the variance of the source's."""
    ours, theirs = (np.stack(batches).astype(np.float64) for batches in (got, wanted))
    errors = ours - theirs
    ranks = (ours > np.take_along_axis(ours, theirs.argmax(1)[:, None], 1)).sum(1)
    above, right = (x[:, :, None] > x[:, None] for x in (ours, theirs))
    figures = {
        "score_error": np.sqrt(np.square(errors).mean()),
        "score_error_worst": np.abs(errors).max(),
        "ranking_agreement": above[right].mean() if right.any() else 1.0,
    }
    losses = np.square(errors).ravel() / max(theirs.var(), 1e-12)
    return Compared(losses, ranks.repeat(ours.shape[1]), figures)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
