import json
import math
import random
import tomllib
from pathlib import Path

import pytest

from mlx_assay.verify import api, read_report
from mlx_assay.workflow.goal import search
from tests import chance, tiny


@pytest.mark.parametrize("seed", range(40))
def test_the_search_ends_within_a_twentieth_of_the_smallest_size(seed):
    draw = random.Random(chance.seed(seed))
    at_4, factor, floor = 10 ** draw.uniform(-2, 0.7), draw.uniform(2.5, 4.5), draw.uniform(0, 0.004)
    goal, tried = draw.choice([0.01, 0.05, 0.2]), []

    def kl(bpw):
        tried.append(bpw)
        return floor + at_4 * factor ** (4 - bpw)

    bpw, is_met = search(kl, goal, 5, (2.25, 16))
    assert is_met and len(tried) <= 6
    assert kl(bpw) <= goal
    assert 0.95 * bpw < 2.25 or kl(0.95 * bpw) > goal


def test_a_goal_below_the_dtypes_own_loss_ends_at_floats_and_an_overflow_at_once():
    assert search(lambda bpw: 0.02 + 4 ** (4 - bpw), 0.01, 5, (2.25, 16)) == (16, False)
    assert search(lambda bpw: math.inf, 0.01, 5, (2.25, 16)) == (5, False)


def test_a_goal_makes_a_folder_that_meets_it_and_a_smaller_one_misses(base, monkeypatch):
    Path("few.txt").write_text("Ten green bottles stood along the harbour wall. " * 8)
    flags = ["convert", base, "--max-kl", 0.002, "--calibration", "few.txt"]
    assert tiny.run(*flags, "-o", "out").exit_code == 0
    report = read_report("out")
    assert report.passed and report.as_run.kl <= report.limit == 0.002
    [variant] = tomllib.loads(Path("out/recipe.toml").read_text())["variants"].values()
    assert variant["gates"] == {"max_kl": 0.002} and variant["bpw"] < 8
    assert [path.name for path in Path().glob(".out*")] == []

    smaller = tiny.run(*flags, "--max-size", int(0.95 * report.bytes), "-o", "smaller", "--json")
    assert smaller.exit_code == 1
    assert json.loads(smaller.stdout)["report"]["as_run"]["kl"] > 0.002

    monkeypatch.setattr(api, "measure_loss", None)
    assert "out is up to date" in tiny.run(*flags, "-o", "out").output
    refused = tiny.run("convert", base, "--max-kl", 0.1, "-o", "out")
    assert (refused.exit_code, "Add --replace" in refused.output) == (2, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max-kl 0.1 --no-verify", "Give only one"),
        ("--max-kl nan", "cannot be nan"),
        ("--fit 16GB --bits 4", "each set the size"),
        ("--fit lots", "the Mac's memory"),
        ("--fit 100kB", "Even at 2 bits"),
        ("--bits 4;6", "a list such as 4,6,8"),
        ("--bits 4,7", "7"),
        ("--bits 4 --effort low --method rtn", "Give only one"),
    ],
)
def test_flags_that_cannot_hold_are_refused_before_any_work(base, flags, words):
    result = tiny.run("convert", base, *flags.split(), "-o", "out")
    assert (result.exit_code, words in result.output) == (2, True), result.output
    assert not list(Path().iterdir())
