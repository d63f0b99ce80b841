import json
import os
import shutil
from html.parser import HTMLParser

import pytest

from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.verify import read_report, verify
from mlx_assay.verify.harness import recording
from mlx_assay.verify.report.page import render
from mlx_assay.verify.report.schema import DEFAULT_MAX_KL
from tests import tiny

SCRIPT = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def folder(shop, tmp_path):
    return shutil.copytree(shop.sound("llama", 4), tmp_path / "out")


def test_the_report_is_written_printed_and_free_of_local_paths(shop, folder):
    result = tiny.run("verify", folder, "--json", "--kv-bits", 4)
    assert result.exit_code == 0
    written = json.loads((folder / "parity.json").read_text())
    assert json.loads(result.stdout) == written
    assert written["source"] == {"id": "llama", "revision": None}
    assert written["first_divergence"] is None
    assert 0 < written["kv"]["kl"] < written["quantization"]["kl"]
    for name in ("parity.json", "parity.html"):
        assert not [path for path in (shop.root, folder.parent) if str(path) in (folder / name).read_text()]

    report = read_report(folder)
    assert report.changed_files(folder) == []
    tiny.edit_json(folder / "config.json", rope_theta=1.0)
    (folder / "generation_config.json").rename(folder / "README.md")
    assert report.changed_files(folder) == ["config.json", "generation_config.json"]

    report.name = report.quantization.worst[0].context = report.quantization.worst[1].model[0].token = SCRIPT
    report.widths[1].kl_at_4_bits = 0.0123
    page = Page(render(report))
    assert page.tags.count("svg") == 3
    assert "script" not in page.tags
    assert page.text.count(SCRIPT) == 4
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert "12.3" in page.text.partition("Sensitivity")[2]


def test_a_failure_exits_1_and_leads_both_outputs(folder):
    tiny.edit_json(folder / "config.json", rope_theta=500.0)
    result = tiny.run("verify", folder)
    assert result.exit_code == 1
    cause = "rope_theta is 500.0 and should be 10000.0"
    assert cause in result.stdout.splitlines()[-1]
    assert cause in Page((folder / "parity.html").read_text()).text.partition("Error by layer")[0]
    assert tiny.run("compare", folder).exit_code == 1


def test_a_folder_that_does_not_load_still_gets_a_page(folder):
    tiny.edit_json(folder / "config.json", hidden_size="wide")
    assert 'hidden_size is "wide" and should be 128' in verify(folder).verdict
    assert "Failed" in (folder / "parity.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-kl", "-1"], "--max-kl"),
        (["--max-kl", "nan"], "--max-kl"),
        (["--kv-bits", "7"], "7"),
        (["--text", "absent.txt"], "absent.txt"),
        (["--text", "empty.txt"], "too little text"),
        (["--text", "latin.txt"], "UTF-8"),
        (["--image", "empty.txt"], "takes no images"),
        (["--source", "./absent"], "absent"),
        (["-o", "empty.txt/report"], "is a file"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(folder, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text(" \n")
    (tmp_path / "latin.txt").write_bytes("déjà vu".encode("latin-1"))
    result = tiny.run("verify", folder, *flags)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not list(folder.glob("*parity*"))


def test_what_is_missing_is_asked_for(folder, monkeypatch):
    assert f"[default: {DEFAULT_MAX_KL}]" in " ".join(tiny.run("verify", "--help").stdout.split())
    (folder / "conversion.json").unlink()
    with pytest.raises(InputError, match="--source"):
        verify(folder)
    monkeypatch.setattr(os, "access", lambda path, mode: path != folder)
    with pytest.raises(InputError, match=r"read-only.*-o"):
        verify(folder)


def test_a_hub_repo_is_verified_against_the_streamed_model_that_its_card_names(hub, folder, shop, tmp_path):
    (folder / "conversion.json").unlink()
    (folder / "README.md").write_text("---\nbase_model:\n- maker/llama\n---\n")
    source = hub.serve("maker/llama", shop.source("llama"))
    hub.serve("porter/llama-4bit", folder)
    with pytest.raises(InputError, match="-o"):
        verify("porter/llama-4bit")
    report = verify("porter/llama-4bit", output=tmp_path / "report", stream=True)
    assert (report.passed, report.source.id, report.source.revision) == (True, "maker/llama", source.sha)
    assert read_report(tmp_path / "report").changed_files(folder) == []


def test_the_reference_runs_once_for_a_source_and_its_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    runs, record = [], recording.record
    monkeypatch.setattr(recording, "record", lambda *args, **kwargs: runs.append(record(*args, **kwargs)))
    source = tiny.save_model(tmp_path / "source")
    folders = [convert(source, tmp_path / f"{bits}", bits=bits).folder for bits in (4, 8)]
    assert all(verify(folder).passed for folder in folders)
    assert len(runs) == 1

    tiny.save_model(source, seed=1)
    monkeypatch.setenv("MLX_ASSAY_CACHE_GB", "0.001")
    assert not verify(folders[0]).passed
    assert 0 < sum(file.stat().st_size for file in tmp_path.rglob("*.npy")) <= 1e6
