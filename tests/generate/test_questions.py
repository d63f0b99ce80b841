"""The file that `--prompts` takes, as people save it."""

import pytest

from mlx_assay.errors import InputError
from mlx_assay.generate.questions import read_questions

CHAT = '{"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où?"}]}'


def read(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_questions(path)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "\ufeffWhy?\r\n\r\n \t\r\nOù? \r\n\ufeffA\u2028B", ["Why?", "Où?", "A\u2028B"]),
        ("a.txt", '"Who said this?"\r{braces} too\r', ['"Who said this?"', "{braces} too"]),
        ("A.JSONL", f'\ufeff"a\\nb "\r\n\r\n{{"id": 7, "prompt": "c"}}\r\n{CHAT}', ["a\nb ", "c", "Où?"]),
        ("a.json", f'["a", {{"prompt": "b"}}, {CHAT}]', ["a", "b", "Où?"]),
        ("a.txt", '[\r\n  "a",\r\n  "b"\r\n]\r\n', ["a", "b"]),
        ("a.txt", "[INST] Why? [/INST]", ["[INST] Why? [/INST]"]),
        ("stdin", '{"id": 7, "prompt": "c"}\n"d"\n', ["c", "d"]),
    ],
)
def test_each_line_is_a_prompt(tmp_path, name, content, texts):
    assert [question.text for question in read(tmp_path, name, content)] == texts


def test_a_chats_own_system_message_stands(tmp_path):
    chat, plain = (question.chat("Rhyme.") for question in read(tmp_path, "a.jsonl", f'{CHAT}\n"Où?"'))
    assert [[turn["content"] for turn in turns] for turns in (chat, plain)] == [
        ["Be brief.", "Où?"],
        ["Rhyme.", "Où?"],
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a",}', "not valid JSON"),
        ("Why?", "not valid JSON"),
        ('["a", "b"]', "must hold a JSON object"),
        ('{"text": "a"}', "neither"),
        ('{"prompt": "a", "messages": []}', "both"),
        ('{"prompt": 7}', "not text"),
        ('""', "empty prompt"),
        ('"\\ud83d"', "half of a character"),
        ('{"messages": "a"}', "not a list"),
        ('{"messages": [{"role": "user"}]}', "message 1 has no text"),
        ('{"messages": [{"role": "human", "content": "a"}]}', "is not one of"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "nothing to answer"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(InputError, match=rf"Line 3 of .*a\.jsonl.*{cause}"):
        read(tmp_path, "a.jsonl", f'"fine"\n\n{line}\n')


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[\n]", "no prompts"),
        (b'[\n"a", 7]', "Item 2 of"),
        (b"\n \n", "no prompts"),
        ("Why?".encode("utf-16"), "UTF-8"),
        ("Why?".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, "a.txt", content)
