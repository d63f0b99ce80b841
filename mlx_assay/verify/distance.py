"""How far two results are apart."""

import math
from typing import NamedTuple

import numpy as np

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.config import text_section
from mlx_assay.verify.expected import Arrays
from mlx_assay.verify.probes import Probe
from mlx_assay.verify.runner import Outputs

CHUNK_ROWS = 16
# PyTorch runs a recurrence in chunks and MLX token by token, which rounds quite differently.
RECURRENT_SLACK = 10


class Gap(NamedTuple):
    absolute: float
    excess: float
    """The error over what float32 rounding may cause. Up to 1, the results agree."""

    @property
    def agrees(self) -> bool:
        return self.excess <= 1


def is_recurrent(config: Config) -> bool:
    section = text_section(config)
    return "linear_attention" in (section.get("layer_types") or ()) or "linear_num_key_heads" in section


def gap(probe: Probe, got: Outputs, wanted: Outputs | Arrays) -> Gap:
    # A rotation's angle grows with the position, and so does its rounding.
    allowed = 1e-4 * (1 + len(probe.ids) / 1024)
    errors, excesses = [], []
    for name, ours in got.items():
        theirs = wanted[name]
        if ours.shape != theirs.shape:
            return Gap(math.inf, math.inf)
        rows = range(0, len(ours), CHUNK_ROWS)
        chunks = [(ours[row : row + CHUNK_ROWS], theirs[row : row + CHUNK_ROWS]) for row in rows]
        with np.errstate(invalid="ignore"):
            error = float(np.max([np.abs(a - b).max() for a, b in chunks]))
        errors.append(error if math.isfinite(error) else math.inf)
        excesses.append(errors[-1] / (allowed * max(float(theirs.max()), -float(theirs.min()), 1e-6)))
    return Gap(max(errors), max(excesses))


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
    """In float64, for differences too small for float32's sums."""
    total = 0.0
    with np.errstate(all="ignore"):
        for row in range(0, len(model), CHUNK_ROWS):
            p, q = (log_softmax(x[row : row + CHUNK_ROWS].astype(np.float64)) for x in (reference, model))
            total += float((np.exp(p) * (p - q)).sum())
    return max(total, 0) / len(model) if math.isfinite(total) else math.inf


def typical_error(got: np.ndarray, right: np.ndarray) -> float:
    """A few tokens that change experts must not decide it."""
    errors = token_errors(got, right)
    return (
        float(np.minimum(errors, np.quantile(errors, 0.8, method="lower")).mean())
        if np.isfinite(errors).all()
        else math.inf
    )


def output_error(got: Outputs, right: Outputs) -> float:
    if "logits" in got:
        return math.sqrt(mean_kl(right["logits"], got["logits"]))
    return max(typical_error(got[name], right[name]) for name in got)
