import shutil

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    tiny.save_model(root / "whole")
    tiny.save_model(root / "sharded", shard_size="600KB")
    tiny.save_model(root / "tied", tie_word_embeddings=True)
    return root


@pytest.fixture
def source(originals, tmp_path):
    """A tiny Llama that a test may change."""
    return shutil.copytree(originals / "whole", tmp_path / "source")


@pytest.fixture
def sharded(originals, tmp_path):
    return shutil.copytree(originals / "sharded", tmp_path / "source")


@pytest.fixture
def tied(originals, tmp_path):
    return shutil.copytree(originals / "tied", tmp_path / "source")


@pytest.fixture(scope="session")
def logits(originals):
    """Of `source` and `sharded`, as they come."""
    return tiny.torch_logits(originals / "whole")
