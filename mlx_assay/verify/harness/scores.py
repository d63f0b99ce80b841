"""The loss of a model against the reference: the KL of each token, and the statistics of a report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mlx_assay.metrics import interval, log_softmax
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.report.schema import Loss, Slice, TokenChoice, WorstToken, is_within

Decode = Callable[[Sequence[int]], str]

_BLOCK_TOKENS = 64
# So few stay in a CPU's cache.
_CHUNK_VALUES = 1 << 16
_WORST, _CHOICES, _CONTEXT_TOKENS = 8, 3, 16


@dataclass(frozen=True)
class Scores:
    """One value for each kept position of a probe."""

    probe: Probe
    kl: np.ndarray
    rank: np.ndarray
    """How many tokens the model prefers to the reference's first choice."""
    surprise: np.ndarray
    """`[2, positions - 1]`: minus the log-probability of the next token, in the reference and the model."""
    worst: list[WorstToken]


def score(probe: Probe, reference: np.ndarray, model: np.ndarray, decode: Decode) -> Scores:
    """Compare two sets of logits `[positions, vocabulary]`, a few rows at a time to bound the memory."""
    count = len(model)
    has_labels = probe.kind != "image"
    following = np.append(probe.ids[1:], 0) if has_labels else np.zeros(count, int)
    kl, rank, surprise = np.empty(count), np.empty(count, int), np.empty((2, count))
    step = max(1, _CHUNK_VALUES // model.shape[1])
    for start in range(0, count, step):
        rows = slice(start, start + step)
        with np.errstate(all="ignore"):
            p, q = np.asarray(reference[rows]), np.asarray(model[rows])
            each, first = np.arange(len(p)), p.argmax(1)
            rank[rows] = np.count_nonzero(q > q[each, first][:, None], axis=1)
            p, q = p - p[each, first][:, None], q - q.max(1, keepdims=True)
            weights = np.exp(p)
            sums = np.stack([weights.sum(1), np.exp(q).sum(1)]).astype(np.float64)
            surprise[:, rows] = np.log(sums) - [p[each, following[rows]], q[each, following[rows]]]
            p -= q
            kl[rows] = (np.vecdot(weights, p) / sums[0] + np.log(sums[1] / sums[0])).clip(0)

    def choices(logits: np.ndarray) -> list[TokenChoice]:
        probabilities = np.exp(log_softmax(logits))
        top = np.argpartition(-probabilities, min(_CHOICES, len(logits) - 1))[:_CHOICES]
        top = top[np.argsort(-probabilities[top])]
        return [
            TokenChoice(token=decode([int(token)]), probability=float(probabilities[token])) for token in top
        ]

    worst = [
        WorstToken(
            kind=probe.kind,
            position=int(row),
            context=decode(probe.ids[max(0, row + 1 - _CONTEXT_TOKENS) : row + 1].tolist()),
            kl=float(kl[row]),
            reference=choices(reference[row]),
            model=choices(model[row]),
        )
        for row in (np.argsort(-kl)[:_WORST] if has_labels and np.isfinite(kl).all() else ())
    ]
    return Scores(probe, kl, rank, surprise[:, : count - 1 if has_labels else 0], worst)


def summarize(every: list[Scores], max_kl: float) -> Loss | None:
    """None if a logit was not finite. If there is text, an image is listed apart and left out of the mean."""
    if not every or not all(np.isfinite(scores.kl).all() for scores in every):
        return None
    main = [scores for scores in every if scores.probe.kind != "image"] or every
    kl, rank = (np.concatenate([getattr(scores, name) for scores in main]) for name in ("kl", "rank"))
    surprise = np.concatenate([scores.surprise for scores in main], axis=1)
    # Past e^700 a float overflows, and JSON has no infinity.
    reference_ppl, ppl = np.exp(surprise.mean(1).clip(max=700)).tolist() if surprise.size else (None, None)
    runs = [
        run for scores in main for run in np.array_split(scores.kl, max(1, len(scores.kl) // _BLOCK_TOKENS))
    ]
    blocks = [(len(run), float(run.mean())) for run in runs]

    by_kind = []
    for kind in dict.fromkeys(scores.probe.kind for scores in every):
        chosen = [scores for scores in every if scores.probe.kind == kind]
        by_kind.append(
            _slice(kind, np.concatenate([s.kl for s in chosen]), np.concatenate([s.rank for s in chosen]))
        )
    positions = np.concatenate([np.arange(len(scores.kl)) for scores in main])
    edges = np.unique(np.linspace(0, positions.max() + 1, 9).astype(int))
    spans = {f"{low}–{high - 1}": (low <= positions) & (positions < high) for low, high in pairwise(edges)}
    bins, counts = np.unique(np.floor(3 * np.log10(kl.clip(max(kl.mean() / 1000, 1e-9)))), return_counts=True)
    images = [part.kl for part in by_kind if part.name == "image"]
    return Loss(
        passed=is_within(max([float(kl.mean()), *images]), max_kl),
        tokens=len(kl),
        kl=float(kl.mean()),
        kl_interval=interval(blocks),
        kl_median=float(np.median(kl)),
        kl_p99=float(np.quantile(kl, 0.99)),
        kl_max=float(kl.max()),
        top1=float((rank == 0).mean()),
        top5=float((rank < 5).mean()),
        ppl=ppl,
        reference_ppl=reference_ppl,
        by_kind=by_kind,
        by_position=[_slice(name, kl[within], rank[within]) for name, within in spans.items()],
        histogram={f"{10 ** (edge / 3):.2g}": int(count) for edge, count in zip(bins, counts, strict=True)},
        blocks=blocks,
        worst=sorted((token for scores in main for token in scores.worst), key=lambda t: -t.kl)[:_WORST],
    )


def _slice(name: str, kl: np.ndarray, rank: np.ndarray) -> Slice:
    return Slice(name=name, tokens=len(kl), kl=float(kl.mean()), top1=float((rank == 0).mean()))
