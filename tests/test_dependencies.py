"""Every package that we import is declared, and our own plumbing exists only where a library's differs."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import filelock
import pydantic
import pytest
from huggingface_hub import RepoCard, parse_hf_uri

from mlx_assay.checkpoint.locate import parse_hub_name
from mlx_assay.disk import locked
from mlx_assay.errors import InputError
from mlx_assay.publish.card import Card
from mlx_assay.units import parse_size

ROOT = Path(__file__).parents[1]


def project_name(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def imported_packages():
    for path in (ROOT / "mlx_assay").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_third_party_import_is_declared_and_pinned():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        each for name in ("vision", "retrieval", "speech") for each in project["optional-dependencies"][name]
    ]
    declared = set(map(project_name, project["dependencies"] + extras)) - {"mlx-assay"}
    providers = packages_distributions()
    undeclared = {
        package
        for package in set(imported_packages()) - sys.stdlib_module_names - {"mlx_assay"}
        if declared.isdisjoint(map(project_name, providers.get(package, [package])))
    }
    assert not undeclared
    assert declared <= set(map(project_name, (ROOT / "constraints.txt").read_text().split()))


def test_pydantic_misreads_sizes_that_we_refuse_or_read_exactly():
    theirs = pydantic.TypeAdapter(pydantic.ByteSize).validate_python
    assert all(parse_size(text) == theirs(text) for text in ("2G", "2 gb", "2GiB", "750"))
    assert (theirs("4.1GB"), parse_size("4.1GB")) == (4_099_999_999, 4_100_000_000)
    assert theirs("1,5GB") == 1
    with pytest.raises(InputError, match="is not a size"):
        parse_size("1,5GB")


@pytest.mark.parametrize("page", ["a/b", "a/b/", "a/b/tree/refs%2Fpr%2F1", "a/b/blob/main/config.json"])
def test_an_address_is_read_as_the_hub_client_reads_it(page):
    theirs = parse_hf_uri(f"https://huggingface.co/{page}")
    assert parse_hub_name(f"https://huggingface.co/{page}") == (theirs.id, theirs.revision)


@pytest.mark.parametrize(
    ("address", "named"),
    [
        ("https://huggingface.co/gpt2", ("gpt2", None)),
        ("https://www.huggingface.co/a/b", ("a/b", None)),
        ("https://huggingface.co/a/b/commit/abc", ("a/b", "abc")),
    ],
)
def test_the_hub_client_refuses_addresses_that_people_paste(address, named):
    assert parse_hub_name(address) == named
    with pytest.raises(ValueError, match="Invalid HF URI"):
        parse_hf_uri(address)


@pytest.mark.parametrize(
    ("text", "metadata"),
    [
        ("---\nthumbnail: null\n---\nMine.", {"thumbnail": None}),
        ("--- \nlicense: mit\n---\n", {"license": "mit"}),
    ],
)
def test_the_hub_clients_card_loses_metadata_that_the_user_wrote(text, metadata):
    assert Card.parse(str(Card.parse(text, "card")), "card").metadata == metadata
    assert Card.parse(str(RepoCard(text)), "card").metadata == {}


def test_filelock_cannot_lock_a_folder_itself(tmp_path):
    with pytest.raises(OSError):
        filelock.FileLock(tmp_path).acquire(blocking=False)
    with locked(tmp_path, wait=False):
        assert not list(tmp_path.iterdir())
        with pytest.raises(BlockingIOError), locked(tmp_path, wait=False):
            pass
