"""Which repos may be replaced, and which files count as a model's."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save

from mlx_assay.convert import convert
from mlx_assay.errors import InputError
from mlx_assay.publish import publish
from tests import tiny
from tests.hub import Repo
from tests.publish.test_publish import MODEL, OURS, REPO, WRITES

TORCH, MLX, UNMARKED = (save({"w": np.ones(2)}, kind) for kind in ({"format": "pt"}, {"format": "mlx"}, None))
CONFIG = b'{"model_type": "llama"}'
MLX_MODEL = {"config.json": CONFIG, "model.safetensors": MLX}
INDEX = "model.safetensors.index.json"


def holding(hub, files):
    hub.repos[REPO] = Repo()
    hub.repos[REPO].commit(files)
    return hub.repos[REPO]


def index(*shards):
    return json.dumps({"weight_map": dict(enumerate(shards))}).encode()


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": CONFIG, "model.safetensors": TORCH},
        {"config.json": CONFIG, "model.safetensors": b"damaged"},
        {"model-00001-of-00002.safetensors": UNMARKED},
        {"config.json": CONFIG, INDEX: index("part.safetensors"), "part.safetensors": TORCH},
        MLX_MODEL | {"model-00001-of-00001.safetensors": TORCH},
        MLX_MODEL | {"pytorch_model.bin": b"x"},
        {"Q4/tiny.GGUF": b"x"},
        {"onnx/model.onnx": b"x"},
        {"adapter_model.safetensors": TORCH},
        {"adapters.safetensors": UNMARKED},
        {"unet/weights.safetensors": TORCH},
        {"best.pt": b"x"},
    ],
    ids="+".join,
)
def test_a_repo_with_another_kind_of_model_is_left_alone(hub, verified, files):
    holding(hub, files)
    for flags in ({}, {"dry_run": True}, {"pull_request": True}, {"override_gate": True}):
        with pytest.raises(InputError, match=f"not an MLX folder.*such as {REPO}-mlx"):
            publish(verified, REPO, **flags)
    assert not hub.seen(*WRITES)


def test_a_model_that_arrives_after_the_first_look_is_left_alone(hub, verified):
    repo = holding(hub, {})
    hub.fail("validate", lambda: repo.commit({"model.safetensors": TORCH}) and None)
    with pytest.raises(InputError, match="not an MLX folder"):
        publish(verified, REPO)
    assert not hub.seen(*WRITES)


def test_an_mlx_source_is_not_replaced_by_what_was_made_from_it(hub, verified, tmp_path):
    hub.serve(REPO, verified)
    smaller = convert(REPO, tmp_path / "smaller", bits=4).folder
    for name in (REPO, "Ada/Tiny-8BIT", "tiny-8bit"):
        with pytest.raises(InputError, match="was made from"):
            publish(smaller, name)
    assert not hub.seen(*WRITES)
    assert publish(smaller, "ada/tiny-4bit").commit


def test_only_the_old_models_files_go_and_a_dry_run_names_each(hub, verified, monkeypatch):
    gone = {"a.safetensors": MLX, "words.txt": b"", "merges.txt": b"", "kv-profile.json": b""}
    gone["additional_chat_templates/tools.jinja"] = b""
    kept = ["tokenizer_ideas.md", "spam.model", "vocab_v2.json", "model_probe.safetensors", "probe.pt"]
    kept += ["chat_template_draft.jinja", "my_processor_config.json", "corpus.txt", "LICENSE.md"]
    settings = b'{"vocab_file": "/somewhere/words.txt", "train_file": "corpus.txt"}'
    replaced = {"config.json": CONFIG, INDEX: index("a.safetensors"), "tokenizer_config.json": settings}
    repo = holding(hub, gone | replaced | dict.fromkeys(kept, b"mine"))
    with monkeypatch.context() as patch:
        patch.delenv("HF_TOKEN")
        lines = tiny.run("publish", verified, REPO, "--dry-run").stdout.splitlines()
    assert {line.split()[-1] for line in lines if line.startswith("Would delete")} == gone.keys()
    result = tiny.run("publish", verified, REPO, "--json")
    assert json.loads(result.stdout)["deleted"] == sorted(gone)
    assert all(name in result.stderr for name in (*gone, "model_probe.safetensors"))
    assert repo.files.keys() == MODEL | OURS | set(kept)


def test_a_dry_run_goes_on_without_the_hub(hub, verified):
    holding(hub, MLX_MODEL)
    hub.fail("info", "drop", times=9)
    assert publish(verified, REPO, dry_run=True).deleted is None


def test_only_files_that_a_loader_a_config_or_the_card_names_are_uploaded(folder):
    wanted = ["LICENSE-MODEL", "Notice.txt", "words.txt", "own.py", "ranks.tiktoken", "LICENSE-ACME.txt"]
    private = ["tokenizer_corpus.txt", "vocab_staff.json", "licence_keys.txt", "notice_of_leave.md"]
    private += ["spam.model", "chat_template_draft.txt", "corpus.txt", "train.py", "tokenizer_trainer.py"]
    for name in wanted + private:
        (folder / name).write_text("{}")
    (folder / "own.py").write_text('NAMES = {"vocab_file": "ranks.tiktoken"}  # From "corpus.txt".')
    (folder / "README.md").write_text("---\nlicense: other\nlicense_link: LICENSE-ACME.txt\n---\n")
    code = {"AutoTokenizer": ["own.Tokenizer", None]}
    tiny.edit_json(folder / "tokenizer_config.json", vocab_file="words.txt", auto_map=code)
    tiny.edit_json(folder / "config.json", train_file="corpus.txt", data="train.json")
    shutil.copy(folder / "config.json", folder / "old_processor_config.json")
    files = publish(folder, REPO, dry_run=True, override_gate=True).files
    assert files.keys() - MODEL - OURS == set(wanted)
