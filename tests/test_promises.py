"""A program that follows a release's manual keeps working. Only names that a page shows are used here."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import click
import mlx.core as mx
import numpy as np
import pytest

from mlx_assay.cli import cli
from mlx_assay.convert import convert
from mlx_assay.errors import CheckFailed, InputError
from mlx_assay.models import load_model
from mlx_assay.publish import publish
from mlx_assay.quantize.kv import Setting, make_cache, reorder, setting_for
from mlx_assay.verify import compare, read_report, verify
from tests import tiny

STORED = Path(__file__).with_name("stored")
FOLDER = STORED / "format-1" / "folder"
OFFERED = {
    name: set(words.split())
    for name, _, words in (line.partition(":") for line in (STORED / "surface.txt").read_text().splitlines())
}


def flags(command, path=()):
    yield " ".join(path), {flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"}
    for name, child in command.commands.items() if isinstance(command, click.Group) else ():
        yield from flags(child, (*path, name))


def fields(result):
    return {field.name for field in dataclasses.fields(result)}


def test_every_released_flag_and_argument_remains():
    now = dict(flags(cli, ["mlx-assay"]))
    for function in (convert, verify, compare, read_report, publish, load_model):
        now[function.__name__] = set(inspect.signature(function).parameters)
    for name in OFFERED.keys() - {"Options", "Conversion", "Publication"}:
        assert OFFERED[name] <= now[name], name


def test_every_released_option_and_result_remains(tmp_path):
    options = json.loads((FOLDER / "conversion.json").read_text())["options"]
    assert OFFERED["Options"] <= options.keys()
    options |= {"calibration": None, "bpw": None, "bits": 8}
    converted = convert(tiny.save_model(tmp_path / "source"), tmp_path / "out", **options)
    assert OFFERED["Conversion"] <= fields(converted)
    assert OFFERED["Publication"] <= fields(publish(converted.folder, "you/tiny", dry_run=True))


def test_the_two_errors(tmp_path):
    with pytest.raises(InputError):
        convert(tmp_path, tmp_path / "out")
    folder = convert(tiny.save_model(tmp_path / "source"), tmp_path / "out", bits=4).folder
    assert not verify(folder, max_kl=1e-9).passed
    with pytest.raises(CheckFailed):
        publish(folder, "you/tiny", dry_run=True)


@pytest.mark.parametrize("page", sorted(STORED.glob("manual-*/*.md")), ids=lambda page: page.name)
def test_every_import_of_a_released_manual_works(page):
    for statement in re.findall(r"^from mlx_assay.* import .*", page.read_text(), re.MULTILINE):
        names = {}
        exec(statement, names)
        assert len(names) > 1


def test_the_kv_cache_is_made_and_reordered_as_documented():
    model, ids = load_model(FOLDER), mx.array(tiny.IDS)
    alone = np.array(model(ids).astype(mx.float32))[0, -1]
    for setting in (setting_for(FOLDER), Setting(keys=(8,), values=(4,), start=1000)):
        assert model(ids, cache=make_cache(model, setting))[0, -1].argmax() == alone.argmax()
    batch = make_cache(model, setting_for(FOLDER, 4), left_padding=[0, 12])
    model(mx.concatenate([ids, ids[:, ::-1]]), cache=batch)
    reorder(batch, [1, 1, 0])
    first, second, third = np.array(model(mx.array([[7]] * 3), cache=batch).astype(mx.float32))
    assert np.abs(first - second).max() < 1e-4 < np.abs(first - third).max()
