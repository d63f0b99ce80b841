import json
import shutil
from itertools import combinations, pairwise

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import BatchKVCache
from safetensors import safe_open

from mlx_assay.checkpoint import open_checkpoint
from mlx_assay.convert import convert
from mlx_assay.convert import plan as shards
from mlx_assay.convert.split import split
from mlx_assay.distributed.parts import balanced_ranges, open_own
from mlx_assay.distributed.ranks import ALONE, Ranks
from mlx_assay.distributed.share import load_share, weight_bytes
from mlx_assay.errors import InputError
from mlx_assay.models import load_model
from mlx_assay.models.cpu_layers import tune_for_device
from mlx_assay.models.registry import family_for
from tests import tiny
from tests.distributed import worker
from tests.models.vision.made import noise


class Chain:
    """Parts in one process, called as a model."""

    def __init__(self, parts):
        self.parts = list(parts)

    def make_cache(self):
        return [part.make_cache() for part in self.parts]

    def __call__(self, states, cache=None):
        for part, own in zip(self.parts, cache or [None] * len(self.parts), strict=True):
            states = part(states, cache=own)
        return states


def names_in(folder):
    return {name for file in folder.glob("*.safetensors") for name in safe_open(file, "np").offset_keys()}


def assert_same(parts, whole):
    np.testing.assert_equal(worker.exercise(Chain(parts)), worker.exercise(whole))


def test_parts_hold_only_what_they_need(made, tmp_path):
    result = tiny.run("split", made("llama", 4), "--parts", 3, "-o", tmp_path / "parts", "--json")
    listed, folders = json.loads(result.stdout), sorted((tmp_path / "parts").iterdir())
    assert [part["folder"] for part in listed] == list(map(str, folders))
    ends = [{name.split(".")[1] for name in names_in(folder)} - {"layers"} for folder in folders]
    assert ends == [{"embed_tokens"}, set(), {"embed_tokens", "norm"}]
    assert set().union(*map(names_in, folders)) == names_in(made("llama", 4))
    for part, folder in zip(listed, folders, strict=True):
        layers = {int(name.split(".")[2]) for name in names_in(folder) if ".layers." in name}
        assert layers == set(range(part["start"], part["stop"]))
        assert weight_bytes(load_model(folder)) == part["bytes"]
        assert (folder / "tokenizer.json").exists()


@pytest.mark.parametrize(("name", "bits"), [("llama", 4), ("phi3", 0), ("phimoe", None)])
def test_parts_and_layer_ranges_give_the_whole_models_logits(made, tmp_path, name, bits):
    folder = made(name, bits)
    assert_same((load_model(part.folder) for part in split(folder, tmp_path, parts=3)), load_model(folder))
    assert_same((load_model(folder, layers=range(*ends)) for ends in ((0, 1), (1, 4))), load_model(folder))


def test_only_the_first_part_holds_the_tower_and_sees_images(made, tmp_path):
    folder = made("phi3_v", 4)
    written = split(folder, tmp_path, parts=2)
    assert [any("vision" in name for name in names_in(part.folder)) for part in written] == [True, False]
    checkpoint = open_checkpoint(folder)
    inputs = family_for(checkpoint.config).image_inputs(checkpoint, "What is it?", [noise(40, 40)])
    ids = mx.array(inputs.pop("input_ids"))
    first, last, whole = (tune_for_device(load_model(path)) for path in (*sorted(tmp_path.iterdir()), folder))
    np.testing.assert_array_equal(last(first(ids, **inputs)), whole(ids, **inputs))


def test_a_padded_batch_passes_longropes_limit_in_parts(made):
    whole = load_model(made("phi3", 0))
    chain = Chain(load_model(made("phi3", 0), layers=range(start, start + 2)) for start in (0, 2))
    caches = [[BatchKVCache([0, 3]) for _ in range(count)] for count in (4, 2, 2)]
    ids = mx.array(np.tile(worker.IDS, 2))
    for start, stop in pairwise((0, 30, 31, 34, 35, 36, 40)):
        np.testing.assert_array_equal(
            chain(ids[:, start:stop], caches[1:]), whole(ids[:, start:stop], caches[0])
        )


def test_a_layer_range_fetches_only_its_files(made, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_BYTES", 200_000)
    folder = convert(made("phi3"), tmp_path / "out").folder
    hub.serve("ada/phi", folder)
    part = load_model("ada/phi", layers=range(1, 2))
    whole_files = {r.path.rpartition("/")[2] for r in hub.seen("download") if "range" not in r.headers}
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in index.items() if ".layers.1." in name}
    assert {name for name in whole_files if name.endswith(".safetensors")} == needed
    assert part(mx.ones((1, 3, 128))).shape == (1, 3, 128)


def test_parts_follow_each_machines_memory(made, tmp_path):
    result = tiny.run("split", made("llama", 0), "--memory", "3 mb, 1MB", "-o", tmp_path / "parts", "--json")
    assert [(part["start"], part["stop"]) for part in json.loads(result.stdout)] == [(0, 3), (3, 4)]


@pytest.mark.parametrize("seed", range(20))
def test_no_other_cut_leaves_the_fullest_machine_emptier(seed):
    chance = np.random.default_rng(seed)
    depth = int(chance.integers(4, 10))
    capacities = chance.integers(1, 5, chance.integers(1, 5)).tolist()
    layers, embedding = chance.integers(1, 100, depth).tolist(), int(chance.integers(200))
    sizes = {f"model.layers.{index}.w": size for index, size in enumerate(layers)}

    def fullest(cuts):
        held = [sum(layers[a:b]) + embedding * (a == 0 or b == depth) for a, b in pairwise((0, *cuts, depth))]
        return max(np.divide(held, capacities))

    ranges = balanced_ranges(sizes | {"model.embed_tokens.weight": embedding}, depth, capacities)
    best = min(map(fullest, combinations(range(1, depth), len(capacities) - 1)))
    assert fullest([held.layers.start for held in ranges[1:]]) == best


def test_ten_parts_sort_in_order(tmp_path):
    source = tiny.save_model(tmp_path / "source", num_hidden_layers=10, hidden_size=32, intermediate_size=32)
    written = split(source, tmp_path / "parts", parts=10)
    assert [part.folder for part in written] == sorted((tmp_path / "parts").iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Say how to split"),
        (["--parts", 0], "from 1 to"),
        (["--parts", 10**12], "from 1 to"),
        (["--parts", 5], "Use at most 4"),
        (["--parts", 3, "--memory", "1GB,1GB"], "2 sizes for 3 parts"),
        (["--memory", "1GB,much"], "is not a size"),
        (["--memory", "64,32"], "its machine has 64 bytes"),
        (["--parts", 2, "--memory", "1MB"], "Add a machine"),
    ],
)
def test_bad_requests_write_nothing(made, tmp_path, flags, message):
    result = tiny.run("split", made("llama", 0), *flags, "-o", tmp_path / "parts")
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert message in result.stderr


def test_misused_parts_are_explained(made, tmp_path):
    whole = made("phi3", 0)
    first, last = (part.folder for part in split(whole, tmp_path / "parts", parts=2))
    for mistake, message in [
        (lambda: split(first, tmp_path / "again", parts=2), "a part already"),
        (lambda: split(whole, tmp_path / "parts", parts=2), "already holds"),
        (lambda: load_model(first, layers=range(1, 3)), "holds only layers 0 to 1"),
        (lambda: load_model(whole, layers=range(2, 5)), r"within range\(0, 4\)"),
        (lambda: load_model(whole, layers=range(0, 4, 2)), "not a run"),
        (lambda: load_model(last)(mx.array(worker.IDS)), "only hidden states"),
        (lambda: load_model(first)(mx.zeros((1, 2, 128))), "takes ids"),
        (lambda: load_share(open_own(first, ALONE), ALONE), "Start 2 ranks"),
        (lambda: open_own(first.parent, ALONE), "Start 2 ranks"),
        (
            lambda: open_own(shutil.copytree(first, tmp_path / "one" / first.name).parent, Ranks(1, 2)),
            "part-2-of-2, which",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            mistake()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "newer"),
        ({"start": "0"}, "damaged"),
        ({"stop": 3}, "lacks"),
        ({"stop": 1}, "part.json"),
    ],
)
def test_an_edited_part_file_is_refused(made, tmp_path, change, message):
    part = shutil.copytree(split(made("phi3", 0), tmp_path / "parts", parts=2)[0].folder, tmp_path / "copy")
    tiny.edit_json(part / "part.json", **change)
    with pytest.raises(InputError, match=message):
        load_model(part)
