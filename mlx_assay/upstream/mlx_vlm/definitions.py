"""Tell which models mlx-vlm defines from its source files, since importing it takes seconds."""

import ast
from functools import cache
from pathlib import Path

from mlx_assay.upstream.source_text import assigned_literals, package_folder


def is_installed() -> bool:
    return package_folder("mlx_vlm") is not None


def has_vision_definition(model_type: str) -> bool:
    package, name = package_folder("mlx_vlm"), model_type.lower()
    return package is not None and _aliases(package).get(name, name) in _definitions(package)


def has_decoder_definition(model_type: str) -> bool:
    package, name = package_folder("mlx_vlm"), model_type.lower()
    return package is not None and _aliases(package).get(name, name) in _decoders(package)


def vision_types() -> list[str]:
    package = package_folder("mlx_vlm")
    names = {*_definitions(package), *_aliases(package)} if package else ()
    return sorted(filter(has_vision_definition, names))


@cache
def drafted_types() -> frozenset[str]:
    """The families whose multi-token prediction head it splits off."""
    package = package_folder("mlx_vlm")
    body = ast.parse((package / "speculative/drafters/mtp_split.py").read_bytes()).body if package else []
    return frozenset(assigned_literals(body).get("MTP_SPLITTERS", ()))


@cache
def _aliases(package: Path) -> dict[str, str]:
    return assigned_literals(ast.parse((package / "utils.py").read_bytes()).body)["MODEL_REMAPPING"]


@cache
def _definitions(package: Path) -> frozenset[str]:
    """Those with a tower. mlx-vlm also defines text models."""
    return frozenset(
        file.parent.name
        for file in package.glob("models/*/__init__.py")
        if file.with_name("vision.py").exists() or b"VisionConfig" in file.read_bytes()
    )


@cache
def _decoders(package: Path) -> frozenset[str]:
    return frozenset(
        file.parent.name
        for file in package.glob("models/*/__init__.py")
        if file.with_name("language.py").exists() or b"LanguageModel" in file.read_bytes()
    )
