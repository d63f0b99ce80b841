import json

import pytest

from mlx_assay.models.load import load_tokenizer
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
