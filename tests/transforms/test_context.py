"""A folder declares the context over which its stock runtime is right, and LongRoPE's set is asked for."""

import json
import shlex
import sys

import click
import mlx.core as mx
import numpy as np
import pytest

from mlx_assay.checkpoint.config import context_length
from mlx_assay.cli.conversion_flags import asking_for_context
from mlx_assay.convert import convert
from mlx_assay.errors import ContextNeeded, InputError
from mlx_assay.models import load_model
from mlx_assay.models.registry import family_for
from tests import tiny
from tests.models import phi
from tests.models.vision.made import save_phi3_v


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def stock_error(folder, source, tokens):
    ids = tiny.IDS[:, :tokens]
    return np.abs(tiny.stock_logits(folder, ids) - tiny.torch_logits(source, ids)).max()


@pytest.fixture(scope="module")
def longrope(tmp_path_factory):
    return phi.save(tmp_path_factory.mktemp("longrope"), sliding_window=None)


@pytest.mark.parametrize(("model_type", "stops"), [("mistral", False), ("phi3", False), ("gemma2", True)])
def test_a_window_that_nothing_mends_becomes_the_context(model_type, stops, tmp_path):
    source = tiny.save_model(tmp_path / "source", model_type, sliding_window=16, head_dim=32)
    result = convert(source, tmp_path / "mlx")
    config = config_of(result.folder)
    assert (config["max_position_embeddings"], "context_limit" in config) == (16, stops)
    assert "declares a context of 16 tokens" in result.notes[-1]
    assert family_for(config).deviations(config) == []
    assert stock_error(result.folder, source, 16) < 1e-4 < stock_error(result.folder, source, 17)
    if not stops:
        ours = np.array(load_model(result.folder)(mx.array(tiny.IDS)))
        assert np.abs(ours - tiny.torch_logits(source)).max() < 1e-4


@pytest.mark.parametrize(("context", "right", "wrong"), [(24, 24, None), (40, 40, 24), ("max", 48, 24)])
def test_the_context_picks_longropes_set(longrope, context, right, wrong, tmp_path):
    folder = convert(longrope, tmp_path / "mlx", context=context).folder
    config = config_of(folder)
    assert context_length(config) == (2048 if context == "max" else context)
    assert stock_error(folder, longrope, right) < 1e-4
    assert [found.chosen for found in family_for(config).deviations(config)] == ([True] if wrong else [])
    assert not wrong or stock_error(folder, longrope, wrong) > 0.1


@pytest.mark.parametrize("rope", [{"rope_type": "default"}, {"rope_type": "dynamic", "factor": 2.0}])
def test_any_model_takes_a_lower_context_and_no_higher_one(rope, tmp_path):
    source = tiny.save_model(tmp_path / "source", rope_parameters=rope)
    folder = convert(source, tmp_path / "mlx", context=" 1K").folder
    assert config_of(folder)["max_position_embeddings"] == 1024
    assert stock_error(folder, source, 48) < 1e-4
    for context, cause in ((2049, "has 2048"), (0, "cannot be"), ("1.5k", "cannot be"), (True, "cannot be")):
        with pytest.raises(InputError, match=cause):
            convert(source, tmp_path / "other", context=context)


def test_the_command_gives_both_commands_and_fetches_no_weights(longrope, hub, tmp_path):
    hub.serve("maker/long", longrope)
    result = tiny.run("convert", "maker/long", "-o", tmp_path / "a b", "--bits", 4, "--no-verify")
    assert result.exit_code == 2
    assert not list(tmp_path.rglob("*.safetensors"))
    commands = [shlex.split(line)[1:] for line in result.stderr.splitlines() if "mlx-assay convert" in line]
    assert [command[-2:] for command in commands] == [["--context", "32"], ["--context", "2048"]]
    assert tiny.run(*commands[0]).exit_code == 0
    assert config_of(tmp_path / "a b")["quantization"]["bits"] == 4


def test_a_recipe_is_asked_before_its_first_variant(longrope, tmp_path):
    recipe = f"source = '{longrope}'\n[variants.short]\ncontext = 32\n[variants.open]\n"
    (tmp_path / "recipe.toml").write_text(recipe)
    result = tiny.run("run", tmp_path / "recipe.toml", "-o", tmp_path / "out")
    assert (result.exit_code, result.stderr.count("mlx-assay run")) == (2, 2)
    assert not (tmp_path / "out").exists()


def test_a_terminal_is_asked(monkeypatch):
    def make(context):
        if context is None:
            raise ContextNeeded(32, 2048)
        return context

    with click.testing.CliRunner().isolation("7\n2048\n"):
        for stream in (sys.stdin, sys.stderr):
            monkeypatch.setattr(stream, "isatty", lambda: True)
        assert asking_for_context(make, None) == "2048"


def test_these_need_no_choice(longrope, tmp_path):
    assert "--context 2048" in tiny.run("inspect", longrope).stdout
    assert tiny.run("generate", longrope, "--prompt", "a", "--max-tokens", 1).exit_code == 0
    kept = config_of(convert(longrope, tmp_path / "python").folder)["rope_scaling"]
    assert (kept["long_factor"], kept["short_factor"]) == tuple(
        phi.longrope()[f"{which}_factor"] for which in ("long", "short")
    )
    equal = phi.longrope() | {"long_factor": phi.longrope()["short_factor"]}
    chosen = convert(longrope, tmp_path / "chosen", context="max").folder
    sources = [phi.save(tmp_path / "equal", rope=equal), save_phi3_v(tmp_path / "vision", crops=1), chosen]
    for number, source in enumerate(sources):
        assert tiny.run("convert", source, "-o", tmp_path / f"out{number}", "--no-verify").exit_code == 0
