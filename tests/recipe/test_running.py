import json
import re
import tomllib
from pathlib import Path

import huggingface_hub
import pytest

from mlx_assay.convert import convert
from mlx_assay.convert.record import file_sha256
from mlx_assay.reference.model import Reference
from mlx_assay.verify import read_report
from tests import tiny
from tests.adapters import made
from tests.hub import READ_TOKEN
from tests.models import phi
from tests.models.vision.made import save_phi3_v

RECIPE = """
source = "acme/base"
publish.repo = "{model}-{variant}"

[variants.too-small]
bits = 2
gates.max_kl = 0.001

[variants.no-experts]
bits = 4
experts_only = true

[variants.8bit]
bits = 8

[variants.float]
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("recipe") / "base", seed=5)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    return folder


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(recipe, *flags):
    Path("r.toml").write_text(recipe)
    return tiny.run("run", "r.toml", "-o", "made", *flags)


def statuses(result):
    return {outcome["variant"]: outcome["status"] for outcome in json.loads(result.stdout)["variants"]}


def test_a_recipe_publishes_what_passes_and_stock_mlx_lm_runs_the_download(hub, source, monkeypatch, capsys):
    hub.serve("acme/base", source)
    passes, run_reference = [], Reference.run
    monkeypatch.setattr(Reference, "run", lambda *call: passes.append(1) or run_reference(*call))
    result = run(RECIPE, "--json")
    assert result.exit_code == 1 and list(statuses(result).values()) == [
        "failed",
        "error",
        *["published"] * 2,
    ]
    assert set(hub.repos) == {"acme/base", "ada/base-8bit", "ada/base-float"}
    whole = [request.path for request in hub.seen("download") if "range" not in request.headers]
    assert len(whole) == len(set(whole)) and any(path.endswith("model.safetensors") for path in whole)
    assert len(passes) == 1
    page = Path(json.loads(result.stdout)["comparison"]).read_text()
    assert all(f"base-{name}" in page for name in ("too-small", "8bit", "float"))

    download = Path(huggingface_hub.snapshot_download("ada/base-8bit"))
    report = read_report(Path("made/base-8bit"))
    assert {name: file_sha256(download / name) for name in report.files} == report.files
    assert read_report(download) == report
    card = (download / "README.md").read_text()
    assert "license: mit" in card and "base_model: acme/base" in card
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    assert capsys.readouterr().out.strip()

    written = {path: path.stat().st_mtime_ns for path in Path("made").glob("*/[mp]*")}
    hub.requests.clear()
    assert statuses(run(RECIPE, "--json")) == statuses(result) and not hub.seen("put", "commit")
    assert written == {path: path.stat().st_mtime_ns for path in written}

    assert tiny.run("run", download / "recipe.toml", "-o", "again").exit_code == 0
    assert read_report(Path("again/base-8bit")).files == report.files and not hub.seen("commit")


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        (RECIPE, ["--repo", "ada/one"], "Put {variant}"),
        (RECIPE, ["--repo", "ada/{modle}-{variant}"], "cannot hold {modle}"),
        (RECIPE, ["--repo", "other/{variant}"], "cannot create repos under other"),
        (RECIPE, ["--variant", "8bits"], "The nearest is 8bit"),
        (RECIPE + "bitz = 4", [], "nearest valid one is bits"),
        (RECIPE + "trust_remote_code = true", [], "add --trust-remote-code"),
        (RECIPE.replace("acme/base", "acme/bass"), [], "acme/bass"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_mistake_stops_the_run_before_any_work(hub, source, recipe, flags, message):
    hub.serve("acme/base", source)
    result = run(recipe, *flags)
    assert result.exit_code == 2 and message in result.stderr
    assert not hub.seen("download", "create") and not Path("made").exists()


def test_a_dry_run_needs_no_right_to_write(hub, source, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    flags = ("--source", source, "--variant", "8BIT")
    assert "read-only" in run(RECIPE, *flags).stderr and not Path("made").exists()
    assert statuses(run(RECIPE, *flags, "--dry-run", "--json")) == {"8bit": "passed"} and not hub.repos


def test_an_edited_recipe_remakes_what_it_changes_and_keeps_the_users_files(source):
    recipe, folder = f'source = "{source}"\n[variants.v]\nbits = 8\n', Path("made/base-v")
    run(recipe)
    (folder / "README.md").write_text("Mine.")
    assert run(recipe + "gates.max_kl = 0").exit_code == 1
    assert run(recipe.replace("= 8", "= 6")).exit_code == 0
    assert json.loads((folder / "config.json").read_text())["quantization"]["bits"] == 6
    assert (folder / "README.md").read_text() == "Mine." and not list(Path("made").glob(".*"))

    (folder / "chat_template.jinja").write_text("Edited.")
    result = run(recipe)
    assert result.exit_code == 2 and "was changed" in result.stderr
    assert (folder / "chat_template.jinja").read_text() == "Edited."


def test_a_run_that_was_killed_between_two_renames_finishes(source):
    convert(source, "made/.base-v.old", bits=4)
    convert(source, "made/.base-v.new", bits=8)
    Path("made/.base-v.old/README.md").write_text("Mine.")
    assert "is up to date" in run(f'source = "{source}"\n[variants.v]\nbits = 8\n').stderr
    assert Path("made/base-v/README.md").is_file() and not list(Path("made").glob(".*"))


def test_a_folders_own_recipe_makes_the_same_weights_and_kv_setting(source, monkeypatch):
    made.save_peft(Path("lora"), source)
    variant = 'bits = 6\nrules = ["down_proj=8/32"]\nadapter = "lora"\ngates.max_kl = 0.3\nkv.bits = 8\n'
    assert (
        run(f'source = "{source}"\n[variants.tuned]\n{variant}', "--repo", "a/b", "--dry-run").exit_code == 0
    )
    own = tomllib.loads(Path("made/base-tuned/recipe.toml").read_text())
    assert own["variants"]["tuned"]["gates"] == {"max_kl": 0.3} and "publish" not in own
    profiles = []
    monkeypatch.setattr(
        "mlx_assay.quantize.kv.profile.api.profile",
        lambda folder, **budget: profiles.append((str(folder), budget)),
    )
    for output in ("made", "again"):
        assert tiny.run("run", "made/base-tuned", "-o", output).exit_code == 0
    assert profiles == [("again/base-tuned", {"bits": 8, "trust_remote_code": False})]
    for name in ("model.safetensors", "config.json", "recipe.toml"):
        assert file_sha256(Path("again/base-tuned", name)) == file_sha256(Path("made/base-tuned", name))
    card = tiny.run("publish", "made/base-tuned", "a/b", "--dry-run").stdout
    assert 'adapter = "./lora"' in card and "## KV cache" in card


def test_the_recipe_that_convert_writes_makes_the_same_weights(source):
    first = convert(source, "first", bits=5, group_size=32, dtype="float16", rules=["layers.0=float"])
    assert tiny.run("run", "first/recipe.toml", "-o", "made").exit_code == 0
    assert read_report(Path("made/base-5bit")).files == first.files


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("phi-3.5-mini", lambda folder: phi.save(folder, sliding_window=None)),
        ("phi-3.5-moe", lambda folder: phi.save(folder, "phimoe", sliding_window=None)),
    ],
)
def test_a_phi_recipe_passes_on_a_stand_in(name, save):
    save(Path("phi"))
    result = tiny.run("run", name, "--source", "phi", "--json")
    assert set(statuses(result).values()) == {"passed"}, result.stderr


def test_the_phi_vision_recipe_converts_rightly_and_fails_for_mlx_vlm():
    save_phi3_v(Path("phi"), crops=1)
    result = tiny.run("run", "phi-3.5-vision", "--source", "phi", "--variant", "8bit", "--json")
    assert statuses(result) == {"8bit": "failed"}
    assert "The conversion is right" in result.stderr
    assert "mlx-vlm drops the BOS token after an image" in result.stderr


def test_one_variant_alone_keeps_the_others_in_the_comparison(source):
    recipe = (
        f'source = "{source}"\n[variants.narrow]\nbits = 6\n[variants.wide]\nbits = 8\n[variants.never]\n'
    )
    for name in ("narrow", "wide"):
        assert run(recipe, "--variant", name).exit_code == 0
    page = Path("made/base-compare.html").read_text()
    assert [name in page for name in ("base-narrow", "base-wide", "base-never")] == [True, True, False]
