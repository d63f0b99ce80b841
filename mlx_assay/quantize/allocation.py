"""Spend a budget of bytes where it saves the most loss: a knapsack with one choice from each list."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Sizes are rounded up to this many parts of the budget, and what that wastes is spent afterwards.
_PARTS = 1 << 16
_NEARLY_FULL = 0.993


class Choice(NamedTuple):
    nbytes: int
    loss: float


def allocate(
    choices: Sequence[Sequence[Choice]], budget: int, nearly_full: float = _NEARLY_FULL
) -> list[int]:
    """The index to take from each list. The smallest of each must fit the budget together.

    A plan that takes at least the share `nearly_full` of the budget is preferred to any other.
    """
    floors = [min(choice.nbytes for choice in options) for options in choices]
    spare = budget - sum(floors)
    unit = max(1, -(-spare // _PARTS))
    parts = spare // unit
    sizes = [
        [-(-(choice.nbytes - floor) // unit) for choice in options]
        for options, floor in zip(choices, floors, strict=True)
    ]

    # least[n] is the least loss of the lists so far in exactly n parts.
    least = np.full(parts + 1, np.inf)
    least[0] = 0
    taken = np.zeros((len(choices), parts + 1), np.uint8)
    for row, (options, counts) in enumerate(zip(choices, sizes, strict=True)):
        before, least = least, np.full(parts + 1, np.inf)
        for index, (choice, count) in enumerate(zip(options, counts, strict=True)):
            if count <= parts:
                trial = before[: parts + 1 - count] + choice.loss
                np.putmask(taken[row, count:], trial < least[count:], index)
                np.minimum(least[count:], trial, out=least[count:])

    # Losses are estimates, so a plan that uses the budget is preferred to one that seems not to need it.
    start = min(parts, max(0, int(nearly_full * budget) - sum(floors)) // unit)
    used = start + int(least[start:].argmin()) if np.isfinite(least[start:]).any() else int(least.argmin())
    picks = [0] * len(choices)
    for row in reversed(range(len(choices))):
        picks[row] = int(taken[row, used])
        used -= sizes[row][picks[row]]
    return _spend_the_rest(choices, picks, budget)


def _spend_the_rest(choices: Sequence[Sequence[Choice]], picks: list[int], budget: int) -> list[int]:
    while True:
        held = [options[pick] for options, pick in zip(choices, picks, strict=True)]
        left = budget - sum(choice.nbytes for choice in held)
        upgrades = [
            ((old.loss - new.loss) / (new.nbytes - old.nbytes), row, index)
            for row, (old, options) in enumerate(zip(held, choices, strict=True))
            for index, new in enumerate(options)
            if 0 < new.nbytes - old.nbytes <= left and new.loss <= old.loss
        ]
        if not upgrades:
            return picks
        _, row, picks[row] = max(upgrades)
