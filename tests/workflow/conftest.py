import pytest
import torch

from tests import tiny


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("workflow") / "base", dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
