"""What is built, what it needs, and the Python that `make` takes. Nothing here uses the network."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from mlx_assay.kernels import missing_kernels
from tests import tiny

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
HEADING, *HAVE_WHEELS = Path(__file__).with_name("macos-14-wheels.txt").read_text().splitlines()
PYTHONS = HEADING.partition("for Python ")[2].split()
MAKE = shutil.which("make")


def build(kind, tree, **variables):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    return subprocess.run(
        [sys.executable, "-c", code], cwd=tree, env=os.environ | variables, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Unpacked. It is built from a tree that holds compiled kernels and what Finder leaves."""
    tree = tmp_path_factory.mktemp("tree")
    shutil.copytree(ROOT / "mlx_assay", tree / "mlx_assay", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    (tree / "mlx_assay" / ".DS_Store").touch()
    build("sdist", tree).check_returncode()
    with tarfile.open(next(tree.glob("dist/*.tar.gz"))) as archive:
        archive.extractall(tree / "unpacked", filter="data")
    return next(tree.glob("unpacked/*"))


def test_with_no_compiler_the_sdist_gives_a_whole_wheel_that_converts(sdist, tmp_path):
    build("wheel", sdist, CC="no-such-compiler").check_returncode()
    with zipfile.ZipFile(next(sdist.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tmp_path)
        held = {name for name in wheel.namelist() if name.startswith("mlx_assay/")}
    files = (path for path in (ROOT / "mlx_assay").rglob("[!.]*") if path.is_file())
    assert held == {str(path.relative_to(ROOT)) for path in files if path.suffix not in (".so", ".pyc")}

    tiny.save_model(tmp_path / "source")
    code = "import mlx_assay.cli, mlx.core as mx; mx.set_default_device(mx.cpu); mlx_assay.cli.main()"
    command = [sys.executable, "-c", code, "convert", "source", "--bits", "4", "-o", "out", "--no-verify"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stderr.count("without its C kernels") == 1


def test_a_wheel_for_release_is_not_built_without_kernels(sdist):
    result = build("wheel", sdist, CC="no-such-compiler", CIBUILDWHEEL="1")
    assert result.returncode and "no-such-compiler" in result.stderr


def test_the_kernels_are_built_where_they_can_be():
    """Their build is optional, so a mistake in the C would otherwise only make everything slower."""
    compiler = os.environ.get("CC", sysconfig.get_config_var("CC")).split()[0]
    if not (shutil.which(compiler) and Path(sysconfig.get_path("include"), "Python.h").exists()):
        pytest.skip("there is no compiler, or no Python.h")
    assert missing_kernels() == []


def needed_on_a_mac(requirements):
    needs = [need for need in map(Requirement, requirements) if need.name != PROJECT["name"]]
    return [need for need in needs if not need.marker or need.marker.evaluate({"sys_platform": "darwin"})]


def pins(lines):
    return {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}


def test_the_pins_are_those_that_have_wheels_for_macos_14():
    """After a change of dependencies, run `python -m benchmarks.platforms.macos_wheels`."""
    recorded, pinned = pins(HAVE_WHEELS), pins((ROOT / "constraints.txt").read_text().split())
    assert {name: pinned.get(name) for name in recorded} == recorded
    for requirements in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()):
        for need in needed_on_a_mac(requirements):
            assert recorded[canonicalize_name(need.name)] in need.specifier


def test_the_vision_extra_keeps_out_an_opencv_that_macos_14_would_compile():
    needs = {need.name: need for need in needed_on_a_mac(PROJECT["optional-dependencies"]["vision"])}
    assert "5.1.0.95" not in needs["opencv-python"].specifier


def test_requires_python_admits_the_pythons_that_were_resolved_and_none_older():
    assert list(SpecifierSet(PROJECT["requires-python"]).filter(["3.9", "3.10", *PYTHONS])) == PYTHONS


def plan_with(folder, pythons):
    """What `make` would run in a new clone, with only these Pythons: name -> version and machine."""
    for name, (version, machine) in pythons.items():
        pretend = (
            f"import ensurepip, platform, sys; sys.version_info = ({version.replace('.', ', ')}, 0); "
            f"sys.platform = 'darwin'; platform.machine = lambda: '{machine}'; exec(sys.argv[2])"
        )
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", pretend])} "$@"\n')
        (folder / name).chmod(0o755)
    for name in ("Makefile", "pyproject.toml", "setup.py", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    command = [MAKE, "--dry-run", "demo"]
    return subprocess.run(command, cwd=folder, env={"PATH": str(folder)}, capture_output=True, text=True)


@pytest.mark.skipif(not MAKE, reason="there is no make")
@pytest.mark.parametrize("version", PYTHONS)
def test_make_passes_over_apples_python(version, tmp_path):
    result = plan_with(tmp_path, {"python3": ("3.9", "arm64"), f"python{version}": (version, "arm64")})
    assert f"python{version} -m venv" in result.stdout


@pytest.mark.skipif(not MAKE, reason="there is no make")
@pytest.mark.parametrize("python", [("3.9", "arm64"), ("3.15", "arm64"), ("3.13", "x86_64")], ids=str)
def test_make_says_how_to_get_a_python(python, tmp_path):
    result = plan_with(tmp_path, {"python3": python})
    assert result.returncode and "brew install python@3.13" in result.stderr
