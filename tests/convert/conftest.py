import pytest
import torch

from tests import tiny


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("llama"), dtype=torch.bfloat16, shard_size="200KB")
    # mlx_lm.convert casts to the dtype that transformers 4 wrote, and reads its RoPE base.
    tiny.edit_json(folder / "config.json", torch_dtype="bfloat16", rope_theta=10000.0)
    return folder


@pytest.fixture(scope="session")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    return tiny.save_model(folder, "mixtral", dtype=torch.bfloat16, num_local_experts=4)
