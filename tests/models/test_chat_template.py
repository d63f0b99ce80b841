import json

import pytest
from tokenizers import Tokenizer, processors

from mlx_assay.checkpoint.tokenizer import load_tokenizer
from tests import tiny

IN_PARTS = (
    "  {% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %};{% endfor %}"
)


@pytest.mark.parametrize(
    ("content", "expected"),
    [("Hi", "user:Hi;"), ([{"type": "image"}, {"type": "text", "text": "Hi"}], "user:<image>Hi;")],
)
def test_a_processors_template_takes_strings_as_well_as_parts(tmp_path, content, expected):
    tiny.save_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llava", "vision_config": {}}')
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": IN_PARTS}))
    chat = [{"role": "user", "content": content}]
    assert load_tokenizer(tmp_path).apply_chat_template(chat, tokenize=False) == expected


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_chat_opens_with_one_bos_token_where_the_tokenizer_adds_it(tmp_path, opening):
    tiny.save_tokenizer(tmp_path)
    backend = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "llava", "vision_config": {}}')
    (tmp_path / "chat_template.jinja").write_text(opening + IN_PARTS.lstrip())
    chat = [{"role": "user", "content": "Hi"}]
    assert load_tokenizer(tmp_path).apply_chat_template(chat, tokenize=False) == "<s>user:Hi;"
