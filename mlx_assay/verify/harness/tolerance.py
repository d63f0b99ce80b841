"""Whether two results agree within float32's rounding."""

import math
from typing import NamedTuple

import numpy as np

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.config import text_section
from mlx_assay.metrics import CHUNK_ROWS, mean_kl, typical_error
from mlx_assay.reference.cache import Arrays
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.harness.streamed import Outputs

# PyTorch runs a recurrence in chunks and MLX token by token, which rounds quite differently.
RECURRENT_SLACK = 10
# An earlier token may change experts on a tie, which moves the later ones a little.
MIXTURE_SLACK = 100
# A few frames of Whisper's encoder magnify rounding. In PyTorch the worst has 80 times the usual error.
_FRAME_SLACK = 100


class Gap(NamedTuple):
    absolute: float
    """The largest error of any output."""
    excess: float
    """That error divided by what float32 rounding may cause. Up to 1, the results agree."""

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
        judged = errors[-1]
        if name == "encoder" and math.isfinite(error):
            judged = max(float(np.quantile(np.abs(ours - theirs).max(1), 0.95)), error / _FRAME_SLACK)
        excesses.append(judged / (allowed * max(float(theirs.max()), -float(theirs.min()), 1e-6)))
    return Gap(max(errors), max(excesses))


def gap_apart_from_ties(probe: Probe, got: np.ndarray, wanted: np.ndarray) -> Gap:
    """For two runs of a mixture of experts, whose logits `[positions, vocabulary]` a router's tie may part.

    A tie moves one token far more than the rest. That token may lie before the positions that were kept.
    """
    whole = gap(probe, {"logits": got}, {"logits": wanted})
    if whole.agrees or not math.isfinite(whole.excess):
        return whole
    usual = float(np.median(np.abs(got - wanted).max(1))) / whole.absolute
    is_tie = usual * whole.excess <= MIXTURE_SLACK and (usual <= 0.1 or probe.keep)
    return Gap(usual * whole.absolute, min(usual * whole.excess, 1)) if is_tie else whole


def output_error(got: Outputs, right: Outputs) -> float:
    if "logits" in got:
        return math.sqrt(mean_kl(right["logits"], got["logits"]))
    return max(typical_error(got[name], right[name]) for name in got)
