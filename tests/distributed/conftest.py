import json
import pickle
from functools import cache

import pytest
import torch

from mlx_assay.convert import convert
from tests import tiny
from tests.distributed import ring
from tests.models import phi
from tests.models.vision.made import TOWER, save_phi3_v

# Four ranks get two query heads, one key head and two groups of 32 each.
SIZES = {"num_hidden_layers": 4, "hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 4}
LONGROPE = phi.longrope(pairs=8)
MOE_ROPE = LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.2, "original_max_position_embeddings": phi.LIMIT}
SOURCES = {
    # No count of ranks divides its vocabulary.
    "llama": lambda folder: tiny.save_model(
        folder, tie_word_embeddings=True, attention_bias=True, mlp_bias=True, vocab_size=321, **SIZES
    ),
    "phi3": lambda folder: phi.save(folder, "phi3", rope=LONGROPE, **SIZES),
    "phimoe": lambda folder: phi.save(folder, "phimoe", rope=MOE_ROPE, intermediate_size=128, **SIZES),
    "phi3_v": lambda folder: save_phi3_v(
        folder, tower=TOWER | {"num_hidden_layers": 2}, crops=1, num_hidden_layers=4
    ),
    "sharded": lambda folder: phi.save(
        folder, "phimoe", rope={}, dtype=torch.bfloat16, shard_size="120KB", **SIZES
    ),
}


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """`made("phi3")` is a source, and `made("phi3", 4)` its folder at 4 bits, or in floats at 0."""

    @cache
    def make(name, bits=None, **options):
        folder = tmp_path_factory.mktemp(name)
        if bits is None:
            return SOURCES[name](folder)
        return convert(
            make(name), folder, **({"bits": bits, "group_size": 32} if bits else {}), **options
        ).folder

    return make


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    def run_cases(count, cases, environment=None):
        """Each case's result on each rank. A case that is a list gives every rank its own."""
        folder = tmp_path_factory.mktemp("launch")
        (folder / "cases.json").write_text(json.dumps(cases, default=str))
        worker = ["-m", "tests.distributed.worker", folder / "cases.json", folder]
        ended = ring.run([worker] * count, environment)
        assert not any(rank.status for rank in ended), "\n".join(rank.stderr[-6000:] for rank in ended)
        results = [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(count)]
        return {name: [result[name] for result in results] for name in cases}

    return run_cases
