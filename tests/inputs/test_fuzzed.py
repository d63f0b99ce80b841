"""A short run of benchmarks/robustness/fuzz.py."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.inputs.mutations import converts, save_seeds


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    return save_seeds(tmp_path_factory.mktemp("seeds"))


def test_a_spoilt_checkpoint_converts_or_is_refused(seeds, tmp_path):
    outcomes = set()

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(seeds), st.randoms(use_true_random=True))
    def spoil(seed, random):
        outcomes.add(converts(seed, tmp_path / "out", random))

    spoil()
    assert outcomes == {True, False}
