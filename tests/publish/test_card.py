import html
import json
import re
import tomllib

import pytest
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mlx_assay.convert import convert
from mlx_assay.publish import publish
from mlx_assay.publish.card import as_block, as_text
from tests import tiny
from tests.models.vision import made, others

REPO = "ada/tiny-8bit"
MARKUP = (
    "x\n---\nlicense: evil\n---\n# [a](http://e.example) ![b](c) <script>1</script> | **d** `e` &amp;\n"
    "```\n<!-- mlx-assay:end -->\n<img src=x> {{ 7 * 7 }}"
)


def rendered(markdown):
    return MarkdownIt().enable(["table", "strikethrough"]).render(markdown)


def card_of(folder, **flags):
    return ModelCard(publish(folder, REPO, dry_run=True, **flags).card)


def test_a_local_source_gives_its_licence_and_no_base_model(verified):
    card = card_of(verified)
    assert card.data.to_dict() == {
        "library_name": "mlx",
        "tags": ["mlx", "8-bit", "conversational"],
        "license": "apache-2.0",
        "language": ["en", "no"],
        "pipeline_tag": "text-generation",
    }
    kl = json.loads((verified / "parity.json").read_text())["quantization"]["kl"]
    assert f"<td>{kl:.4f}," in rendered(card.text) and '<img src="parity.png"' in rendered(card.text)
    recipe = tomllib.loads(re.search(r"```toml\n(.*?)```", card.text, re.DOTALL)[1])
    assert recipe["variants"] == {"8bit": {"bits": 8}}


def test_markup_in_names_configs_and_messages_stays_text(folder):
    tags = re.findall(r"<\w+", rendered(card_of(folder).text))
    tiny.edit_json(folder / "parity.json", source={"id": MARKUP, "revision": None})
    (folder / "recipe.toml").write_text(f"source = {json.dumps(MARKUP)}")
    card = card_of(folder)
    assert re.findall(r"<\w+", rendered(card.text)) == tags and card.data.license == "apache-2.0"
    assert " ".join(MARKUP.split()) in html.unescape(rendered(card.text))

    tiny.edit_json(folder / "parity.json", passed=False, verdict=MARKUP, warnings=[MARKUP])
    page = rendered(card_of(folder, override_gate=True).text)
    assert html.unescape(page).count(" ".join(MARKUP.split())) == 3 and "<script" not in page
    tiny.edit_json(folder / "config.json", quantization={"bits": MARKUP, "group_size": MARKUP})
    page = rendered(card_of(folder, override_gate=True).text)
    assert html.unescape(page).count(" ".join(MARKUP.split())) == 2 and "<img" not in page


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text("a1 \n\t!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~", max_size=12).filter(str.strip))
def test_any_text_renders_as_itself(text):
    [content] = re.fullmatch(r"<p>([^<]*)</p>\n", rendered(as_text(text))).groups()
    assert html.unescape(content) == " ".join(text.split())
    [block] = MarkdownIt().parse(as_block(text, "toml"))
    assert block.content == f"{text.strip()}\n"


def test_the_users_card_is_kept_however_it_was_saved(folder):
    own = "---\nlicense: mit\ntags: chat\ndatasets: [mine]\n---\n# Mine\n\nAbout *it*.\n"
    (folder / "README.md").write_text(own)
    card = card_of(folder)
    assert (card.data.license, card.data.tags, card.data.datasets) == (
        "mit",
        ["chat", "mlx", "8-bit", "conversational"],
        ["mine"],
    )
    assert card.text.strip().startswith("# Mine\n\nAbout *it*.\n\n<!-- mlx-assay:start -->")
    (folder / "README.md").write_bytes(b"\xef\xbb\xbf" + own.replace("\n", "\r\n").encode())
    assert card_of(folder).content == card.content


def test_edits_on_the_hub_outlive_the_next_upload(hub, folder):
    publish(folder, REPO)
    repo = hub.repos[REPO]
    repo.commit(repo.files | {"README.md": repo.files["README.md"] + b"\nThanks to all.\n"})
    tiny.edit_json(folder / "parity.json", warnings=["Stock mlx-lm ignores the window."])
    card = publish(folder, REPO).card
    assert card.endswith("Thanks to all.\n") and card.count("## Use it") == 1 and "ignores the window" in card


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("---\nlicense: [\n---\n", "valid YAML"),
        ("---\nbase_model: my own model\n---\n", "not a Hub id"),
        ("<!-- mlx-assay:start -->\nHalf of it.", "no <!-- mlx-assay:end -->"),
    ],
)
def test_a_card_that_cannot_be_used_makes_no_repo(hub, folder, text, cause):
    (folder / "README.md").write_text(text)
    result = tiny.run("publish", folder, REPO)
    assert result.exit_code == 2 and cause in result.stderr and not hub.repos


def test_a_hub_source_is_the_base_model_and_another_licence_gets_its_link(hub, verified, tmp_path):
    source = hub.serve("acme/base", verified.with_name("tiny-llama"))
    source.commit(source.files | {"README.md": b"---\nlicense: other\npipeline_tag: translation\n---\n"})
    folder = convert("acme/base", tmp_path / "out", bits=4).folder
    card = ModelCard(publish(folder, REPO, override_gate=True).card)
    assert (card.data.base_model, card.data.base_model_relation) == ("acme/base", "quantized")
    assert (card.data.license, card.data.license_link) == ("other", "LICENSE")
    assert card.data.pipeline_tag == "translation" and source.sha in card.text


def test_a_vision_models_snippet_runs_in_stock_mlx_vlm(hub, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    made.noise(60, 60).save("picture.png")
    folder = convert(others.save(tmp_path / "source", "idefics3"), "out", bits=8).folder
    card = publish(folder, REPO, override_gate=True).card
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace("=100", "=8"), {})
    assert "pipeline_tag: image-text-to-text" in card and capsys.readouterr().out.strip()
