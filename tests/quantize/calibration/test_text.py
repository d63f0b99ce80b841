import json

import pytest

from mlx_assay.checkpoint.tokenizer import load_tokenizer
from mlx_assay.errors import InputError
from mlx_assay.quantize.calibration.text import MAX_TOKENS, read_passages, token_windows
from tests import tiny

CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    tiny.save_tokenizer(folder)
    return load_tokenizer(folder)


@pytest.mark.parametrize("name", ["text.jsonl", "TEXT.JSONL"])
def test_jsonl_as_an_editor_saves_it(name, tmp_path):
    lines = [json.dumps({"text": "a\u2028b"}, ensure_ascii=False), "", json.dumps({"messages": CHAT}), ""]
    (tmp_path / name).write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read_passages(tmp_path / name) == ["a\u2028b", CHAT]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", "hello".encode("utf-16"), "UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"prompt": "b"}', "Line 2 .* needs"),
        ("a.jsonl", b'{"text": ', "Line 1 .* not valid JSON"),
        ("a.jsonl", b'{"text": "\\ud800"}', "Line 1 .* half of a"),
    ],
)
def test_bad_files_name_the_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_passages(tmp_path / name)


def test_chats_use_the_template_and_little_text_is_warned_of(tokenizer, capsys):
    [window] = token_windows([CHAT], tokenizer, 2048)
    assert tokenizer.decode(window) == "<|user|>Hello</s><|assistant|>Good day</s>"
    assert "Warning" in capsys.readouterr().err


def test_a_chat_that_the_template_refuses_is_still_used(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", "{{ raise_exception('No such role') }}")
    [window] = token_windows([CHAT], tokenizer, 2048)
    assert tokenizer.decode(window) == "user: Hello\n\nassistant: Good day\n\n"


def test_long_text_is_sampled_and_windows_fit_the_model(tokenizer):
    windows = token_windows(["word " * 800] * 100, tokenizer, 128)
    assert {len(window) for window in windows} == {128}
    assert len(windows) * 128 == MAX_TOKENS


def test_the_default_text_is_enough(tokenizer, capsys):
    text = "".join(map(tokenizer.decode, token_windows(read_passages(None), tokenizer, 2048)))
    assert all(sign in text for sign in ("<|assistant|>", "def ", "\\frac", "中国"))
    assert "Warning" not in capsys.readouterr().err
