"""Keeps luck out of tests: other draws for `--seed` and `--nudge`, and equal codes for equal groups."""

import mlx.core as mx
import numpy as np

SEED = 0
NUDGE = False


def seed(own=0):
    """A test's own seed, moved so far by `--seed` that no two runs share one."""
    return own + 1000 * SEED


def nudged(values):
    """As a NumPy array. Under `--nudge`, each value has gone to the next float above or below it."""
    values = np.asarray(values)
    if not NUDGE:
        return values
    directions = np.random.default_rng(seed()).choice([-np.inf, np.inf], values.shape)
    return np.where(values == 0, values, np.nextafter(values, directions.astype(values.dtype)))


def normal(shape, own_seed=0):
    return mx.array(nudged(mx.random.normal(shape, key=mx.random.key(seed(own_seed)))))


class SameCodes:
    """`mx.quantize`, where a group that differs from an earlier one only by float32 error gets its codes.

    Two ways to compute a key sum in different orders, and a value near a rounding boundary then lands a
    whole step apart on some CPUs. With this, both ways quantize the very same numbers, and may be compared
    as tightly as floats are. A group that is really different keeps its own values.
    """

    TOLERANCE = 1e-4
    """Of a group's length."""
    _quantize = staticmethod(mx.quantize)

    def __init__(self):
        self.seen = {}

    def __call__(self, values, group_size, bits, **mode):
        # Only weights are given a mode.
        if mode:
            return self._quantize(values, group_size, bits, **mode)
        groups = np.array(values.astype(mx.float32), np.float64).reshape(-1, group_size)
        seen = np.concatenate([self.seen.get(group_size, groups[:0]), groups])
        lengths = np.square(seen).sum(1)
        own = lengths[-len(groups) :, None]
        near = own + lengths - 2 * groups @ seen.T <= self.TOLERANCE**2 * own
        assert near.any(1).all(), "A group holds NaN or infinity."
        self.seen[group_size] = seen
        earliest = mx.array(seen[near.argmax(1)].astype(np.float32))
        return self._quantize(earliest.reshape(values.shape).astype(values.dtype), group_size, bits)
