"""Benchmarks are too slow to run here, but a rename must not break one unseen."""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "benchmarks"
NAMES = sorted(".".join(path.relative_to(FOLDER).with_suffix("").parts) for path in FOLDER.rglob("*.py"))


@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_imports_and_says_what_it_is(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_the_manual_names_only_benchmarks_that_exist():
    pages = [ROOT / "README.md", ROOT / "Makefile", *(ROOT / "docs").glob("*.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    named = set(
        re.findall(
            r"(?:benchmarks\.into_docs |-m benchmarks\.(?!into_docs)|<!-- benchmarks\.)(\w[\w.]*\w)", text
        )
    )
    named |= {path.replace("/", ".") for path in re.findall(r"\bbenchmarks/([\w/]+)\.py", text)}
    assert "speed.conversion" in named
    assert named <= set(NAMES)
