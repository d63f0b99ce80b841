import pytest

from mlx_assay.convert import convert
from tests import tiny


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("source"), tie_word_embeddings=False)


@pytest.fixture(scope="session")
def floats(source, tmp_path_factory):
    return convert(source, tmp_path_factory.mktemp("floats")).folder


@pytest.fixture(scope="session")
def quantized(source, tmp_path_factory):
    return convert(source, tmp_path_factory.mktemp("quantized"), bits=4, rules=["down_proj=6/32"]).folder
