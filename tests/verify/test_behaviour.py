import re
from importlib.resources import files

import pytest
import torch
import transformers

from mlx_assay.convert import convert
from mlx_assay.metrics import wilson_interval
from mlx_assay.tasks import skills
from mlx_assay.verify import read_report, verify
from tests import tiny

TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALLS = {
    '<call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</call>': (
        '<call>\n{"name":"get_weather","arguments":{"city":"Porto"}}\n</call>'
    ),
    "<function={{ f.name }}>{% for k, v in f.arguments.items() %}<{{ k }}>{{ v }}{% endfor %}</function>": (
        "Let me look. <function=get_weather><city>Porto</function>"
    ),
    "[CALL]{{ f.name }}[ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}<|call|>": (
        '[CALL]get_weather[ID]x9Tq2[ARGS]{"city": "Porto"}'
    ),
}


@pytest.fixture
def tokenizer(tmp_path):
    tiny.save_tokenizer(tmp_path)
    return transformers.AutoTokenizer.from_pretrained(tmp_path)


@pytest.mark.parametrize(("written", "reply"), CALLS.items())
def test_a_tool_call_is_judged_by_the_models_own_template(tokenizer, written, reply):
    assert not list(skills.tool_requests(tokenizer))
    calls = "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + written + "{% endfor %}"
    tokenizer.chat_template = TOOLS + tiny.CHAT_TEMPLATE.replace("</s>", f"{calls}</s>")
    first, *later = skills.tool_requests(tokenizer)
    assert first.is_right(reply)
    assert not any(
        map(first.is_right, (reply.replace("Porto", "Oslo"), reply.replace("weather", "time"), reply[:-2]))
    )
    assert later[-1].part == "round 6" and "light rain" in tokenizer.decode(later[-1].ids)


def test_json_loops_and_facts_are_judged(tokenizer):
    request = next(skills.json_requests(tokenizer))
    assert request.is_right('```json\n{"name": "Ines", "age": 23, "city": "Porto"}\n```')
    assert not any(map(request.is_right, ('{"name": "Ines", "age": 23}', "{'name': 1}", "[]", "")))
    assert skills.loops([1, 2, 3] * 8) and not skills.loops([*range(40), *range(40)])
    for trial in skills.recall_requests(tokenizer, 2048):
        text = tokenizer.decode(trial.ids)
        fact = re.search(re.escape(text.rpartition(">")[2]) + r" ([\w ]+)", text)
        assert trial.is_right(f" {fact[1]}.") and not trial.is_right(" 0000.")
        assert 1900 < len(trial.ids) + trial.limit <= 2048
        assert 100 * fact.start() / len(text) == pytest.approx(int(trial.part[6:-1]), abs=12)


def test_the_prompts_share_nothing_with_calibration(tokenizer):
    def runs(text):
        words = re.findall(r"\w+", text.lower())
        return set(zip(*(words[at:] for at in range(6)), strict=False))

    texts = (files("mlx_assay.quantize.calibration") / "texts").iterdir()
    trials = [
        *skills.questions(tokenizer),
        *skills.json_requests(tokenizer),
        *skills.recall_requests(tokenizer, 2048),
    ]
    asked = runs(" ".join(tokenizer.decode(trial.ids) for trial in trials))
    assert not asked & runs(" ".join(path.read_text(encoding="utf-8") for path in texts))


@pytest.mark.parametrize(("passed", "trials"), [(0, 20), (7, 32), (16, 16)])
def test_each_end_of_an_interval_is_196_standard_errors_from_the_share(passed, trials):
    low, high = wilson_interval(passed, trials)
    assert low <= passed / trials <= high + 1e-12 and high - low > 0.1
    for end in (low, high):
        assert (passed / trials - end) ** 2 == pytest.approx(1.96**2 * end * (1 - end) / trials, abs=1e-9)


def test_floats_behave_as_transformers_does_and_two_bits_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(skills, "REPLY_TOKENS", 64)
    source = tiny.save_model(tmp_path / "source", max_position_embeddings=256)
    convert(source, tmp_path / "float")
    result = tiny.run("verify", tmp_path / "float", "--behaviour", "--kv-bits", 8)
    found = read_report(tmp_path / "float").behaviour
    assert "The same first 32 tokens: 100% (89% to 100%)" in result.output
    assert all(skill.folder in (None, skill.source) for skill in found.values())
    assert found["json"].not_measured == "the source lacks this skill"
    assert found["tools"].not_measured == "the template has no tool calls"
    assert found["recall_kv"].not_measured == "the context is too short"

    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
    prompts = tokenizer.pad(
        {"input_ids": [trial.ids for trial in skills.questions(tokenizer)]}, return_tensors="pt"
    )
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        replies = model.generate(**prompts, max_new_tokens=64, do_sample=False)[:, -64:].tolist()
    assert found["stops"].source.passed == sum(1 in reply for reply in replies)
    ended = [reply[: reply.index(1) + 1] if 1 in reply else reply for reply in replies]
    assert found["no_loop"].source.passed == sum(not skills.loops(reply) for reply in ended)

    narrow = verify(convert(source, tmp_path / "two", bits=2).folder, behaviour=True)
    assert narrow.behaviour["same"].folder.rate < 0.5
