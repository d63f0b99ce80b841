"""The package stays easy to find one's way in. import-linter checks the layers."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import grimp
import pytest

from tests import tiny

PACKAGE = Path(__file__).parents[1] / "mlx_assay"
FAMILIES = (PACKAGE / "models" / "families", PACKAGE / "models" / "stock")
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if path.parent not in FAMILIES]


def test_no_module_imports_itself_by_any_way_round():
    graph = grimp.build_graph("mlx_assay", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_no_folder_is_crowded():
    sizes = Counter(path.parent for path in MODULES)
    assert {folder: count for folder, count in sizes.items() if count > 14} == {}


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in MODULES:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(path.name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


@pytest.mark.parametrize("words", ["--help", "convert source --bits 4 --no-verify"])
def test_quick_commands_import_neither_torch_nor_transformers(words, tmp_path):
    tiny.save_model(tmp_path / "source")
    command = [sys.executable, "-X", "importtime", "-m", "mlx_assay", *words.split()]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in lines.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "transformers"}
