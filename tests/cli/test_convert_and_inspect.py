import json
import subprocess
import sys

import pytest

from mlx_assay.cli import cli
from tests import tiny

HEAVY = {"torch", "transformers", "pydantic", "matplotlib", "mlx_lm.utils", "huggingface_hub"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("source"), "qwen2")


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "mlx_assay", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    modules = imported_by("--help")
    assert "click" in modules
    assert not modules & (HEAVY | {"mlx.core", "numpy", "rich"})


def test_converting_a_folder_imports_nothing_heavy(source, tmp_path):
    modules = imported_by("convert", source, "--bits", 4, "--no-verify", "-o", tmp_path / "out")
    assert "mlx.core" in modules
    assert not modules & HEAVY


@pytest.mark.parametrize("name", cli.commands)
def test_every_command_has_examples(name):
    assert f"mlx-assay {name}" in tiny.run(name, "--help").stdout.partition("Example")[2]


def test_inspect_predicts_what_convert_writes(source, tmp_path):
    flags = ("--bits", 3, "--rule", "down_proj=6", "--json")
    plan = json.loads(tiny.run("inspect", source, *flags).stdout)
    written = json.loads(tiny.run("convert", source, *flags, "--no-verify", "-o", tmp_path / "out").stdout)
    assert plan["bytes"] == written["bytes"] == (tmp_path / "out" / "model.safetensors").stat().st_size
    assert {row["module"]: row["width"] for row in plan["modules"]}["model.layers.*.mlp.down_proj"] == "6/64"
    # Keys and values, 2 layers, 2 heads of 32, float32.
    assert plan["cache_bytes_per_token"] == 2 * 2 * 2 * 32 * 4
    assert "model.layers.*.mlp.down_proj" in tiny.run("inspect", source).stdout


def test_convert_verifies_and_its_status_is_the_verdict(source, tmp_path):
    result = tiny.run("convert", source, "--bits", 8, "-o", tmp_path / "out", "--json")
    assert result.exit_code == 0
    assert json.loads(result.stdout)["report"]["passed"]
    assert json.loads((tmp_path / "out" / "parity.json").read_text())["quantization"]["kl"] < 0.01


def test_bad_input_gets_one_line_and_status_2(source, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for arguments, message in [
        (["./absent", "-o", tmp_path / "out"], "neither a folder nor"),
        ([tmp_path, "-o", tmp_path / "out"], "config.json"),
        ([source, "-o", tmp_path], "already holds"),
        ([source, "-o", source], "already holds"),
        ([source, "-o", tmp_path / "notes.txt" / "out"], "notes.txt"),
        ([], "Give one source"),
    ]:
        result = tiny.run("convert", *arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        [line] = result.stderr.splitlines()
        assert message in line
    assert [entry.name for entry in tmp_path.iterdir()] == ["notes.txt"]
