"""Distances between two models' outputs, and their confidence intervals."""

import math
from collections.abc import Sequence

import numpy as np

CHUNK_ROWS = 16
_RESAMPLES = 2000


def token_errors(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Each token's relative error, for `[..., features]`. It is infinite where `got` is not finite."""
    wanted = wanted.reshape(-1, wanted.shape[-1])
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(got.reshape(wanted.shape) - wanted, axis=1)
        return np.nan_to_num(errors / (np.linalg.norm(wanted, axis=1) + 1e-30), nan=np.inf, posinf=np.inf)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def mean_kl(reference: np.ndarray, model: np.ndarray) -> float:
    """The mean KL(reference ‖ model) for logits `[tokens, vocabulary]`. float64 keeps tiny values exact."""
    total = 0.0
    with np.errstate(all="ignore"):
        for row in range(0, len(model), CHUNK_ROWS):
            p, q = (log_softmax(x[row : row + CHUNK_ROWS].astype(np.float64)) for x in (reference, model))
            total += float((np.exp(p) * (p - q)).sum())
    return max(total, 0) / len(model) if math.isfinite(total) else math.inf


def typical_error(got: np.ndarray, right: np.ndarray) -> float:
    """The mean relative error, clipped at its 80th percentile: a few tokens may change experts."""
    errors = token_errors(got, right)
    return (
        float(np.minimum(errors, np.quantile(errors, 0.8, method="lower")).mean())
        if np.isfinite(errors).all()
        else math.inf
    )


def wilson_interval(passed: int, trials: int) -> tuple[float, float]:
    """A 95% interval of a share, which stays sound near 0 and 1 (Wilson, 1927)."""
    z = 1.96
    centre = (passed + z**2 / 2) / (trials + z**2)
    half = z * math.sqrt(passed * (trials - passed) / trials + z**2 / 4) / (trials + z**2)
    return max(centre - half, 0), min(centre + half, 1)


def interval(blocks: Sequence[tuple[int, float]]) -> tuple[float, float]:
    """A 95% bootstrap interval of the mean, from the `(tokens, mean)` of each run of text.

    Neighbouring tokens are not independent, so whole runs are resampled.
    """
    tokens, means = np.array(blocks).T
    drawn = np.random.default_rng(0).integers(len(blocks), size=(_RESAMPLES, len(blocks)))
    low, high = np.quantile((tokens * means)[drawn].sum(1) / tokens[drawn].sum(1), [0.025, 0.975])
    return float(low), float(high)
