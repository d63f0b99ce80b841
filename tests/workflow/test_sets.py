import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from mlx_assay.convert import convert
from mlx_assay.convert.record import read_record
from mlx_assay.publish.card import Card
from mlx_assay.verify.api import verify, verifying_in_turn
from mlx_assay.verify.harness.measurements import Measurements
from mlx_assay.workflow import replacing
from tests import tiny
from tests.hub import USER


def card_of(repo):
    return Card.parse(Path(huggingface_hub.hf_hub_download(repo, "README.md")).read_text(), repo)


def test_a_published_set_links_its_cards_and_a_rerun_uploads_nothing(hub, base):
    hub.serve("acme/base", base)
    command = ["convert", "acme/base", "--bits", "2, 6,8", "--max-kl", 0.01, "-o", "made", "--json"]
    result = tiny.run(*command, "--upload-repo", "{model}-{variant}")
    [made] = json.loads(result.stdout)["sets"]
    statuses = {each["variant"]: each["status"] for each in made["variants"]}
    assert (result.exit_code, statuses) == (1, {"2bit": "failed", "6bit": "published", "8bit": "published"})
    assert Path(made["comparison"]).read_text().count("best trade-off</b>") == 3
    assert (
        read_record(Path("made/base-6bit")).tensors
        == read_record(convert(base, "alone", bits=6).folder).tensors
    )

    def commits():
        return [huggingface_hub.model_info(f"{USER}/base-{bits}bit").sha for bits in (6, 8)]

    for own, other in ((6, 8), (8, 6)):
        card = card_of(f"{USER}/base-{own}bit")
        assert f"](https://huggingface.co/{USER}/base-{other}bit)" in card.markdown
        assert "base-2bit" not in card.markdown
        assert card.metadata["tags"] == ["mlx", f"{own}-bit", "conversational"]
        assert "🟢 **Passed, with the grade excellent.**" in card.markdown
        assert "| 2,048 tokens | 1." in card.markdown
    before = commits()
    assert tiny.run(*command, "--upload-repo", "{model}-{variant}").exit_code == 1
    assert tiny.run("publish", "made/base-6bit", "base-6bit").exit_code == 0
    assert commits() == before


def test_a_source_that_cannot_be_opened_stops_no_other(base):
    other = shutil.copytree(base, "other")
    result = tiny.run("convert", "./absent", base, other, "--bits", "4,8", "--no-verify", "-o", "made")
    assert (result.exit_code, "not done: absent-4bit, absent-8bit" in result.output) == (2, True)
    assert sorted(path.name for path in Path("made").iterdir()) == [
        "base-4bit",
        "base-8bit",
        "other-4bit",
        "other-8bit",
    ]
    twin = shutil.copytree(base, "elsewhere/Base")
    assert "would share their folders" in tiny.run("convert", base, twin, "-o", "twins").output


def test_replace_keeps_the_old_folder_until_the_new_is_whole_and_the_users_files_after(base, monkeypatch):
    def at(bits, *flags, source=base, output="out"):
        return tiny.run("convert", source, "--bits", bits, "--no-verify", "-o", output, *flags)

    def bits():
        return json.loads(Path("out/config.json").read_text())["quantization"]["bits"]

    at(4)
    Path("out/README.md").write_text("Mine.")
    assert "Add --replace" in at(8).output
    with monkeypatch.context() as patch:
        patch.setattr(replacing, "write_folder", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            at(8, "--replace")
    assert "holds the source" in at(8, "--replace", source="out").output
    assert bits() == 4
    assert at(8, "--replace").exit_code == 0
    assert (bits(), Path("out/README.md").read_text()) == (8, "Mine.")
    assert [path.name for path in Path().iterdir()] == ["out"]

    shutil.copytree(base, "theirs")
    assert "already holds other files" in at(8, "--replace", output="theirs").output


def test_folders_share_the_run_with_the_sources_weights_only_if_their_models_are_equal(base, monkeypatch):
    folders = [convert(base, f"{bits}bit", bits=bits).folder for bits in (5, 6, 8)]
    config = json.loads((folders[2] / "config.json").read_text())
    (folders[2] / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    ran, run_twin = [], Measurements._run_twin
    monkeypatch.setattr(
        Measurements, "_run_twin", lambda self: ran.append(self.pair.folder) or run_twin(self)
    )
    with verifying_in_turn(False) as queue:
        first, second, broken = [report() for report in [queue(folder) for folder in folders]]
    assert [Path(folder.source.id).name for folder in ran] == ["5bit", "8bit"]
    assert (first.passed, second.passed, broken.first_divergence.kind) == (True, True, "config")
    assert any(each.name.startswith("cached decoding") for each in second.checks)
    assert second.layers == verify(folders[1]).layers
    assert broken.conversion.max_abs_error > 100 * second.conversion.max_abs_error
