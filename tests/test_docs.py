"""The manual's commands and examples run, on tiny models that a stand-in Hub serves under the real names."""

import importlib
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from mlx_assay.models import families
from mlx_assay.models.registry import own_families
from mlx_assay.models.vision.images import default_picture
from tests import tiny
from tests.hub import USER
from tests.models import phi
from tests.models.vision import made, others
from tests.tasks import made as tasks

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
# The code blocks of the manual of each release.
RELEASED = sorted((ROOT / "tests" / "stored").glob("manual-*/*.md"))
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": lambda folder: tiny.save_model(folder, tie_word_embeddings=True),
    "HuggingFaceTB/SmolVLM-256M-Instruct": lambda folder: others.save(folder, "idefics3"),
    "microsoft/Phi-3.5-mini-instruct": lambda folder: phi.save(folder, sliding_window=None),
    "microsoft/Phi-3.5-vision-instruct": lambda folder: made.save_phi3_v(folder, crops=1),
    "sentence-transformers/all-MiniLM-L6-v2": lambda folder: tasks.save_embedder(folder, "bert"),
    "openai/whisper-tiny": lambda folder: tasks.save_whisper(folder, 1500),
}


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").replace(" you/", f" {USER}/").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("mlx-assay ")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("model") for name in MODELS}
    for name, save in MODELS.items():
        save(folders[name])
    return folders


@pytest.fixture
def desk(hub, models, tmp_path, monkeypatch):
    """An empty working folder but for the files that the pages name."""
    for name, folder in models.items():
        hub.serve(name, folder)
    monkeypatch.chdir(tmp_path)
    default_picture().save("photo.jpg")
    tasks.save_speech("speech.wav", 1)
    Path("questions.txt").write_text("Why is the sky blue?\nName a river.\n")
    sums = [{"prompt": f"{n} and {n}?", "completion": f"{2 * n}."} for n in range(20)]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, sums)))


def label(page):
    return f"{page.parent.name}/{page.name}"


def is_new(page):
    """Whether a released page's examples are not today's, which run anyway."""
    today = ROOT / "README.md" if page.name == "README.md" else ROOT / "docs" / page.name
    return (commands(page), blocks(page, "python")) != (commands(today), blocks(today, "python"))


def upgraded(arguments):
    """A released command, after the upgrade steps of CHANGELOG.md."""
    if arguments[:2] == ["kv", "profile"]:
        return ["512" if argument == "256" else argument for argument in arguments]
    converts_phi_vision = arguments[:2] == ["convert", "microsoft/Phi-3.5-vision-instruct"]
    return [*arguments, "--no-verify"] if converts_phi_vision else arguments


EXAMPLES = [*PAGES, *filter(is_new, RELEASED)]


@pytest.mark.parametrize("page", [page for page in EXAMPLES if commands(page)], ids=label)
def test_a_pages_commands_succeed_in_order(page, desk):
    for arguments in map(upgraded, commands(page)) if page in RELEASED else commands(page):
        result = tiny.run(*arguments)
        if arguments[:2] == ["verify", "phi-vision"]:
            # Stock mlx-vlm is wrong on Phi-3-Vision's images.
            assert (result.exit_code, "The conversion is right" in result.output) == (1, True), result.output
        else:
            assert result.exit_code == 0, (arguments, result.output)


@pytest.mark.parametrize("page", [page for page in EXAMPLES if page.name == "python-api.md"], ids=label)
def test_the_python_example_runs(page, desk):
    names = {}
    exec(blocks(page, "python")[0], names)
    assert names["report"].passed
    assert names["logits"].shape == (1, 3, tiny.SIZES["vocab_size"])


@pytest.mark.parametrize("page", [page for page in EXAMPLES if page.name == "architecture.md"], ids=label)
def test_a_family_is_one_file_and_one_test(page, tmp_path, monkeypatch):
    family, test = blocks(page, "python")[:2]
    (tmp_path / "families").mkdir()
    (tmp_path / "families" / "olmo2.py").write_text(family)
    (tmp_path / "test_olmo2.py").write_text(test)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path / "families")])
    importlib.invalidate_caches()
    own_families.cache_clear()
    try:
        assert "olmo2" in own_families()
        runpy.run_path(tmp_path / "test_olmo2.py")["test_olmo2_is_pytorchs_model"](tmp_path)
    finally:
        own_families.cache_clear()
        sys.modules.pop(f"{families.__name__}.olmo2", None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}
