import pytest

from mlx_assay.verify.report import page
from tests.verify.faults import Workshop


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("verify"))


@pytest.fixture
def no_page(monkeypatch):
    """Its plots take longer than all of a tiny model's checks."""
    monkeypatch.setattr(page, "render", lambda report: "")
