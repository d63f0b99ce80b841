"""`--max-kl` with no width: search for the smallest budget whose folder is within that KL.

Each try is a real folder, run in the stock runtime. The KL falls about fourfold with each bit, so its
logarithm is nearly a line, and the secant method needs few tries.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.text import json_sha256
from mlx_assay.convert.api import plan_job
from mlx_assay.convert.job import Job
from mlx_assay.convert.options import Options
from mlx_assay.convert.record import read_record
from mlx_assay.convert.write.folder import write_folder
from mlx_assay.disk import cache_folder, remove_tree, write_whole
from mlx_assay.log import notice
from mlx_assay.quantize.width import AFFINE_BITS, AFFINE_GROUPS
from mlx_assay.tasks.task import task_named
from mlx_assay.workflow.replacing import beside
from mlx_assay.workflow.spec import FolderSpec

_MOST_TRIES = 10
# The search ends once a folder that is smaller by this share or less misses the goal.
_CLOSE = 0.05
_AIM = 0.9
# Of the KL's logarithm, for each bit.
_USUAL_SLOPE, _LEAST_SLOPE, _MOST_SLOPE = math.log(3.5), math.log(1.3), math.log(5)
# A small model's KL in 4.5 bits a weight, for the first try.
_USUAL_BPW, _USUAL_KL, _USUAL_CALIBRATED_KL = 4.5, 0.2, 0.06
_LEAST_KL = 1e-9


class Try(NamedTuple):
    bpw: float
    kl: float


def options_for_goal(files: Source, spec: FolderSpec, folder: Path) -> Options:
    """If nothing meets the goal, the floats that come nearest. The best try stays beside `folder`."""
    options, goal = spec.options, spec.gates["max_kl"]
    floats = plan_job(files, None, options.unquantized()).plan
    group_size = options.group_size or AFFINE_GROUPS[-1]
    narrowest = replace(options, bpw=None, calibration=None, bits=AFFINE_BITS[0], group_size=group_size)
    least = math.ceil(100 * plan_job(files, None, narrowest).plan.bits_per_weight) / 100

    def sized(bpw: float) -> Options:
        return replace(options, bpw=bpw) if bpw < floats.bits_per_weight else options.unquantized()

    usual = _USUAL_KL if options.method == "rtn" else _USUAL_CALIBRATED_KL
    first = _USUAL_BPW + math.log(usual / max(goal, _LEAST_KL)) / _USUAL_SLOPE
    bpw, is_met = search(
        lambda bpw: _kl(plan_job(files, None, sized(bpw)), spec, folder),
        goal,
        first,
        (least, floats.bits_per_weight),
    )
    if is_met or options.dtype or floats.config["dtype"] == "float32":
        return sized(bpw)
    notice(f"No folder in {floats.config['dtype']} meets the goal, so float32 is tried")
    return options_for_goal(files, replace(spec, options=replace(options, dtype="float32")), folder)


def search(
    measure: Callable[[float], float | None], goal: float, first: float, ends: tuple[float, float]
) -> tuple[float, bool]:
    """The fewest bits a weight found to meet the goal, and True. Else the most that were tried, and False.

    `measure` gives None for a folder that does not run, which no other size would mend.
    """
    (least, most), tries, bpw = ends, list[Try](), first
    best: Try | None = None
    for number in range(1, _MOST_TRIES + 1):
        bpw = most if number == _MOST_TRIES and not best else min(max(round(bpw, 2), least), most)
        if (kl := measure(bpw)) is None:
            return bpw, True
        tries.append(last := Try(bpw, max(kl, _LEAST_KL)))
        best = last if kl <= goal else best
        if not best and (bpw == most or kl == math.inf):
            break
        missed = max((each.bpw for each in tries if each.kl > goal), default=0)
        if best and best.bpw <= max(least, missed / (1 - _CLOSE)):
            break
        bpw += math.log(last.kl / (_AIM * max(goal, _LEAST_KL))) / _slope(tries)
        # A miss at the highest size ends the search. Each step is long enough to tell.
        highest = best.bpw * (1 - 0.9 * _CLOSE) if best else most
        bpw = min(max(bpw, missed * (1 + _CLOSE / 2)), highest)
    return (best.bpw, True) if best else (tries[-1].bpw, False)


def _slope(tries: Sequence[Try]) -> float:
    """Two tries that lie close together give mostly noise."""
    last = tries[-1]
    others = [each for each in tries if abs(each.bpw - last.bpw) > _CLOSE * last.bpw]
    if not others:
        return _USUAL_SLOPE
    other = min(others, key=lambda each: abs(each.bpw - last.bpw))
    return min(max(math.log(other.kl / last.kl) / (last.bpw - other.bpw), _LEAST_SLOPE), _MOST_SLOPE)


def _kl(job: Job, spec: FolderSpec, folder: Path) -> float | None:
    """Figures are kept in the user's cache, so the same command run again tries nothing twice."""
    from mlx_assay.verify.api import measure_loss
    from mlx_assay.verify.report.schema import given_file

    given = {name: spec.gates.get(name) for name in ("text", "image", "audio")}
    facts = [job.fingerprint(), *(str(given_file(path)) for path in given.values())]
    known = cache_folder("goal") / json_sha256(facts)
    with suppress(OSError, ValueError):
        return float(known.read_text(encoding="utf-8"))
    trial, best = beside(folder, "try"), beside(folder, "new")
    if (earlier := read_record(trial)) and earlier.fingerprint != job.fingerprint():
        remove_tree(trial)
    write_folder(job, trial)
    kl = measure_loss(trial, trust_remote_code=spec.options.trust_remote_code, **given)
    if kl is not None:
        measure = task_named(job.family.task).loss
        notice(f"{job.plan.bits_per_weight:.2f} bits a weight give a {measure} of {kl:.3g}")
        with suppress(OSError):
            write_whole(known, repr(kl))
    if kl is not None and kl <= spec.gates["max_kl"]:
        if best.is_dir():
            remove_tree(best)
        trial.rename(best)
    else:
        remove_tree(trial)
    return kl
