"""Kinds of fault that the mutation sweep found."""

import json
import shutil

import pytest

from mlx_assay.verify import verify
from tests import tiny


@pytest.fixture
def folder(shop, tmp_path):
    return shutil.copytree(shop.sound("llama", 4), tmp_path / "out")


def test_a_dtype_that_transformers_refuses(folder):
    tiny.edit_json(folder / "config.json", dtype="bfloat16 ")
    fault = verify(folder).first_divergence
    assert fault.kind == "config"
    assert "dtype is 'bfloat16 '" in fault.cause


def test_a_tokenizer_that_panics(folder):
    pieces = [{"SpecialToken": {"id": "<S>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    content = json.loads((folder / "tokenizer.json").read_text())
    step = {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": {}}
    (folder / "tokenizer.json").write_text(json.dumps(content | {"post_processor": step}))
    assert verify(folder).first_divergence.kind == "tokenizer"
