"""Tell a calibrated weight from a wrong one, where no record says what was done.

A weight that is not plain rounding passes only in a calibrated folder or block, and only within `bounds.py`.
It is held against the source's weight, after any rescaling or rotation that is shown to keep the function.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlx_assay.log import progress
from mlx_assay.tasks.probes import Probe
from mlx_assay.verify.diagnose.tensors import tensor_fault
from mlx_assay.verify.finding import Finding
from mlx_assay.verify.harness.pair import ModelPair
from mlx_assay.verify.harness.parameters import Parameter
from mlx_assay.verify.weights.audit import Match, is_calibrated
from mlx_assay.verify.weights.bounds import float_excess, quantized_excesses
from mlx_assay.verify.weights.links import Link, find_links
from mlx_assay.verify.weights.rescaling import Rescaling
from mlx_assay.verify.weights.rotation import Rotation, looks_rotated


class Problem(NamedTuple):
    name: str
    wanted: Parameter
    symptom: str


class ChangedWeights:
    def __init__(
        self,
        pair: ModelPair,
        weights: dict[str, Parameter],
        matches: dict[str, Match],
        probes: Callable[[], Sequence[Probe]],
        *,
        is_ours: bool = False,
    ) -> None:
        """`probes` is called only if some weight may have been rescaled.

        `is_ours` stands for our own calibration, which rescales nothing, turns nothing and trains no float.
        """
        self._pair, self._weights, self._matches, self._probes = pair, weights, matches, probes
        self._is_ours = is_ours
        self._is_calibrated = is_ours or is_calibrated(pair, weights, matches)
        self._narrowest = min((each.width.bits for each in weights.values() if each.width), default=8)

    def first_fault(self) -> Finding | None:
        if (problem := self._first_problem()) is None:
            return None
        name, wanted, symptom = problem
        return tensor_fault(self._pair, name, self._weights[name], symptom, wanted)

    def _first_problem(self) -> Problem | None:
        blocks = defaultdict(list)
        for name in self._weights:
            blocks[self._pair.layout.block_of(name)].append(name)
        with progress("Testing the weights that differ from the source's", len(blocks)) as advance:
            for block, names in blocks.items():
                problem = self._against(names, self._pair.original, {}, is_noisy=self._is_calibrated)
                if problem and not self._is_ours:
                    if rotation := self._rotation:
                        moved = dict.fromkeys(self._weights, 0.0)
                        return self._against(list(moved), rotation.wanted, moved, is_noisy=True)
                    problem = self._rescaled(block, names) if block else problem
                if problem:
                    return problem
                advance(1)
        return None

    def _rescaled(self, block: str, names: list[str]) -> Problem | None:
        # It takes a writer and a reader to rescale, so one changed weight needs no run of the model.
        changed = sum(self._matches[name] > Match.NUDGED for name in names)
        scales = Rescaling(self._pair, self._weights, block, self._links[block] if changed > 1 else ())
        return self._against(
            names, scales.wanted, scales.doubts, is_noisy=self._is_calibrated or scales.is_used
        )

    def _against(
        self,
        names: list[str],
        wanted: Callable[[str], Parameter | None],
        moved: dict[str, float],
        *,
        is_noisy: bool,
    ) -> Problem | None:
        """`moved` has the weights that `wanted` changes, each with the relative error of that change."""
        trained = self._is_calibrated and not self._is_ours
        for name in names:
            is_plain = self._matches[name] <= Match.NUDGED
            if is_plain and name not in moved:
                continue
            parameter, expected = self._weights[name], wanted(name)
            assert expected is not None
            if not parameter.width and (trained or name in moved):
                excess = float_excess(parameter, expected, moved.get(name, 0.0), trained=trained)
            elif parameter.width and (is_noisy or is_plain):
                excess = max(quantized_excesses(parameter, expected, self._narrowest))
            else:
                return Problem(name, expected, "differs from the source's by more than rounding")
            if not excess.ratio <= 1:
                place = f" in {excess.part}" if excess.part else ""
                return Problem(
                    name, expected, f"has a larger {excess.measure}{place} than calibration explains"
                )
        return None

    @cached_property
    def _links(self) -> dict[str, list[Link]]:
        return find_links(self._pair, self._probes())

    @cached_property
    def _rotation(self) -> Rotation | None:
        changed = sum(match == Match.CHANGED for match in self._matches.values())
        with np.errstate(all="ignore"):
            if 2 * changed < len(self._matches) or not looks_rotated(self._pair, self._weights):
                return None
            rotation = Rotation(self._pair, self._weights, self._links)
            return rotation if rotation.keeps_function(self._probes()[0]) else None
