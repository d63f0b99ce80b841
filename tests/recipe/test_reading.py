import codecs
from dataclasses import fields
from itertools import product
from pathlib import Path

import pytest

from mlx_assay.convert.options import Options
from mlx_assay.errors import InputError
from mlx_assay.recipe.reading import read_recipe, shipped_names
from mlx_assay.recipe.schema import Variant

CLEAN = """format = 1
source = "acme/base"

[gates]
max_kl = 0.5

[publish]
repo = "ada/{model}-{variant}"

[variants.small]
max_size = "2GB"
method = "calibrated"
rules = ["lm_head=8"]

[variants.small.gates]
kv_bits = 8
"""


def read(tmp_path, content):
    (tmp_path / "r.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_recipe(tmp_path / "r.toml")


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("2GB", "2 gb").replace("calibrated", "Calibrated"),
        CLEAN.replace("max_", "Max-").replace("[gates]", "[GATES]").replace("source", "Source"),
        CLEAN.replace('["lm_head=8"]', '"lm_head=8"').replace("= 8", '= "8"').replace('base"', 'base "'),
        CLEAN.replace("format = 1\n", "").replace('"2GB"', "2_000_000_000"),
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved_and_typed(tmp_path, saved):
    recipe = read(tmp_path, saved)
    small = recipe.variants["small"]
    assert (recipe.source, recipe.publish.repo) == ("acme/base", "ada/{model}-{variant}")
    assert (small.spec.options.max_bytes, small.method, small.rules) == (
        2 * 10**9,
        "calibrated",
        ("lm_head=8",),
    )
    assert small.gates.given() == {"max_kl": 0.5, "kv_bits": 8}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("method", "methd", r"\[variants.small\].*'methd'.*nearest valid one is method"),
        ("[gates]", "[gate]", "'gate'.*nearest valid one is gates"),
        ("max_kl", "bits", r"'bits'.*belongs under \[variants.NAME\]"),
        ("method =", "kv_bits = 4\nmethod =", r"'kv_bits'.*belongs under \[gates\]"),
        ("method =", 'Method = "rtn"\nmethod =', "method is given twice"),
        ('"2GB"', "2 gb", "not valid TOML.*max_size = 2 gb"),
        ('"2GB"', "“2GB”", "straight quotes"),
        ("format = 1", "format =\xa01", "NO-BREAK SPACE"),
        ('"2GB"', '"1,5 GB"', "not a size"),
        ('"calibrated"', '"gptq"', "variants.small: method cannot be gptq"),
        ("method =", "bits = 4\nmethod =", "bits, bpw, max_size and fit"),
        ("method =", "bits = true\nmethod =", "bits cannot be true"),
        ("method =", 'calibration = "absent.txt"\nmethod =', "absent.txt, which is not a file"),
        ("kv_bits = 8", "kv_bits = 7", "7"),
        ("kv_bits = 8", "[variants.small.kv]\nbits = 4\nmax_kl = 0.1", "variants.small"),
        ("0.5", "nan", "gates.max_kl cannot be"),
        ("variants.small", 'variants."../up"', "names a folder"),
        ('source = "acme/base"', "", "source is missing"),
        ("acme/base", "./absent", "absent is not a folder"),
        ("format = 1", "format = 2", "newer mlx-assay"),
        ("[gates]", "a" + ".a" * 100_000 + " = 1", "limits"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, CLEAN.replace(old, new))


def test_any_value_is_read_or_refused(tmp_path):
    keys = [*Variant.model_fields, "gates.text", "gates.kv_bits", "kv.max_size", "kv.bits"]
    values = '0 -1 1e400 2.5 "" "~nobody9/x" "\\u0000" [] [1] {} true 2026-01-01'
    for key, value in product(keys, values.split()):
        try:
            recipe = read(tmp_path, f'source = "a/b"\n[variants.v]\n{key} = {value}\n')
        except InputError as error:
            assert "variants.v" in str(error)
        else:
            assert isinstance(recipe.variants["v"].spec.options, Options)


def test_paths_start_from_the_recipes_folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "text.txt").write_text("text")
    recipe = read(tmp_path, 'source = "model"\n[variants.v]\ngates.text = "text.txt"')
    assert recipe.source == str(tmp_path / "model")
    assert recipe.variants["v"].gates.text == str(tmp_path / "text.txt")


def test_a_variant_has_every_option_of_convert():
    assert {field.name for field in fields(Options)} <= Variant.model_fields.keys()


def test_shipped_recipes_are_found_by_name():
    assert len([read_recipe(name) for name in shipped_names()]) == 7
    assert read_recipe("SmolLM2-Quick.toml") == read_recipe("smollm2-quick")
    with pytest.raises(InputError, match=r"Did you mean phi-3\.5-moe"):
        read_recipe("phi3.5-moe")


def test_the_manuals_recipe_is_valid(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "publishing.md").read_text()
    assert (
        read(tmp_path, page.partition("```toml")[2].partition("```")[0]).variants["small"].kv.max_kl == 0.02
    )
