"""The texts that a profile measures on, its margin, and its search, under losses that the test makes up."""

from dataclasses import replace

import numpy as np
import pytest
import transformers

from mlx_assay.errors import InputError
from mlx_assay.quantize.kv import Setting
from mlx_assay.quantize.kv.profile.samples import samples
from mlx_assay.quantize.kv.profile.search import SIDES, Budget, Lane, Search, Sizes, kl_bound
from mlx_assay.quantize.width import AFFINE_BITS
from tests import tiny

LANES = [Lane(layer, side, 2, 64, 4096, False) for layer in range(6) for side in SIDES]
SIZES = Sizes(LANES, 0, 6, 2)
SENSITIVITY = {lane: 0.0005 * 1.5**index for index, lane in enumerate(LANES)}


def loss(setting):
    """Each bit divides a lane's KL by four, and more tokens in floats help a little."""
    widths = {lane: getattr(setting.of_layer(lane.layer), lane.side)[0] for lane in LANES}
    total = sum(SENSITIVITY[lane] * 4.0 ** (3 - bits) for lane, bits in widths.items() if bits < 16)
    return total / setting.recent**0.5


def search(tokens=1024):
    return Search(SIZES, Setting((3,), (3,)), tokens, SENSITIVITY, loss)


def within_kl(max_kl, confirm):
    by_width = {bits: loss(Setting((bits,), (bits,))) for bits in AFFINE_BITS}
    return search().within_kl(max_kl, by_width, lambda setting: 3 * loss(setting), confirm)


@pytest.mark.parametrize("harder", [3, 10, 1e9])
def test_a_setting_grows_until_other_texts_confirm_it(harder):
    setting = within_kl(0.01, lambda setting: harder * loss(setting))
    assert setting.is_floats if harder == 1e9 else 0.004 < harder * loss(setting) <= 0.01


def test_easy_texts_do_not_make_a_setting_smaller():
    assert within_kl(0.01, lambda _: 0) == within_kl(0.01, lambda setting: 3 * loss(setting))
    assert within_kl(0, lambda _: 0).is_floats


@pytest.mark.parametrize("budget", [{"bits": 4}, {"max_size": "5 mb"}])
def test_a_budget_of_bytes_is_filled_and_beats_one_width(budget):
    allowed = Budget(**budget).max_bytes(SIZES)
    assert allowed == (12 * 128 * 4096 * 4.5 / 8 if "bits" in budget else 5e6)
    setting = search().within_bytes(allowed)
    assert 0.97 * allowed < SIZES.total(setting) <= allowed and loss(setting) < loss(Setting((4,), (4,)))


def test_a_short_measurement_cannot_choose_to_keep_its_text_in_floats():
    def recent(tokens):
        return replace(search(tokens), probe=lambda setting: -setting.recent).within_bytes(4_000_000).recent

    assert list(map(recent, (128, 512, 1024))) == [16, 80, 208]


def test_more_bytes_never_give_a_worse_plan():
    losses = [loss(search().within_bytes(allowed, [80])) for allowed in range(3_500_000, 3_620_000, 10_000)]
    assert losses == sorted(losses, reverse=True)


def test_the_bound_covers_the_spread_and_the_growth():
    assert kl_bound(np.array([1.0, 2, 3]), 1.5) == (2 + 2 * 1) * 1.5
    assert kl_bound(np.array([2.0, 2, 2]), 0.5) == pytest.approx(2.6)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tiny.save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.mark.parametrize(
    ("own", "tokens", "length", "counts"),
    [
        (0, 1024, 1024, [0, 0]),
        (600, 1024, 600, [1, 0]),
        (3500, 1024, 1024, [2, 1]),
        (90000, 99999, 45000, [1, 1]),
    ],
)
def test_no_text_is_both_chosen_on_and_confirmed_on(tokenizer, tmp_path, own, tokens, length, counts):
    (text := tmp_path / "own.txt").write_text("".join(f"{number:9} " for number in range(own // 10)))
    sets = samples(tokenizer, tokens, 10**6, text if own else None)
    assert [sum(name.startswith("own") for name, _ in each) for each in sets] == counts
    assert [len(ids) for each in sets for _, ids in each] == [length] * (2 if length > 16384 else 8)
    chosen, confirming = ("".join(tokenizer.decode(ids) for _, ids in each) for each in sets)
    assert not any(confirming[start : start + 80] in chosen for start in range(0, 4 * 600, 80))


def test_a_text_that_is_too_short_is_refused(tokenizer, tmp_path):
    (text := tmp_path / "own.txt").write_text("x" * 511)
    with pytest.raises(InputError, match="shortest text that works has 512"):
        samples(tokenizer, 1024, 2048, text)
