import shutil

import pytest

from mlx_assay.convert import convert
from mlx_assay.verify import verify
from tests import tiny


@pytest.fixture(scope="session")
def verified(tmp_path_factory):
    """An 8-bit folder with its report. Its source lies in a folder that is named after a user."""
    root = tmp_path_factory.mktemp("grace-hopper")
    source = tiny.save_model(root / "tiny-llama")
    (source / "LICENSE").write_text("The terms.\n")
    (source / "README.md").write_text(
        "---\nlicense: apache-2.0\nlanguage: [en, no]\n---\nThe source's card.\n"
    )
    tiny.edit_json(source / "tokenizer_config.json", name_or_path=str(root / "runs" / "checkpoint-9"))
    folder = convert(source, root / "out", bits=8).folder
    assert verify(folder).passed
    return folder


@pytest.fixture
def folder(verified, tmp_path):
    return shutil.copytree(verified, tmp_path / "out")


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that were asked for between tries. None are spent."""
    asked = []
    monkeypatch.setattr("mlx_assay.publish.repo.sleep", asked.append)
    return asked
