import pytest

from tests.verify.faults import Workshop


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("verify"))
