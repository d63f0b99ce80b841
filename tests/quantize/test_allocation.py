import itertools
import random

import pytest

from mlx_assay.quantize.allocation import Choice, allocate


def choices_of(count, scale, generator):
    sizes = [(generator.randint(1, 40) * scale, generator.lognormvariate(0, 2)) for _ in range(count)]
    return [[Choice(size * bits, loss / 4**bits) for bits in (2, 3, 4, 6, 8)] for size, loss in sizes]


def totals(chosen):
    return tuple(map(sum, zip(*chosen, strict=True)))


@pytest.mark.parametrize("seed", range(10))
def test_it_matches_trying_every_combination(seed):
    generator = random.Random(seed)
    choices = choices_of(5, 1, generator)
    every = [totals(chosen) for chosen in itertools.product(*choices)]
    budget = generator.randint(min(every)[0], max(every)[0])
    size, loss = totals(map(list.__getitem__, choices, allocate(choices, budget)))
    assert size <= budget
    fitting = [pair for pair in every if pair[0] <= budget]
    full = [pair for pair in fitting if pair[0] >= int(0.993 * budget)]
    assert loss <= min(loss for _, loss in full or fitting) * (1 + 1e-9)


@pytest.mark.parametrize("share", [0, 0.001, 0.4, 0.99, 1, 3])
def test_large_budgets_are_used_and_never_passed(share):
    choices = choices_of(150, 1_000_003, random.Random(0))
    least, most = (sum(options[end].nbytes for options in choices) for end in (0, -1))
    budget = least + int(share * (most - least))
    size, _ = totals(map(list.__getitem__, choices, allocate(choices, budget)))
    assert 0.99 * min(budget, most) <= size <= budget
