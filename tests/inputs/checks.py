"""What every kind of input must come to: the right logits, or a short refusal."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file

from tests import tiny


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@contextmanager
def edited_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    yield tensors
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def converted(source, output, *flags):
    """The notes. The source must be left as it was."""
    before = contents(source)
    result = tiny.run("convert", source, "-o", output, "--no-verify", "--json", *flags)
    assert result.exit_code == 0, result.output
    assert contents(source) == before
    return " ".join(json.loads(result.stdout)["notes"])


def assert_right(source, output, expected=None, *flags):
    notes = converted(source, output, *flags)
    expected = tiny.torch_logits(source) if expected is None else expected
    np.testing.assert_allclose(tiny.stock_logits(output), expected, atol=1e-4, rtol=0)
    return notes


def assert_refused(source, tmp_path, *words, flags=()):
    before = contents(tmp_path), sorted(tmp_path.iterdir())
    result = tiny.run("convert", source, "-o", tmp_path / "out", "--no-verify", *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    message = result.stderr.partition("Error: ")[2]
    assert 1 <= len(message.splitlines()) <= 2
    assert all(word in message for word in words), message
    assert (contents(tmp_path), sorted(tmp_path.iterdir())) == before
