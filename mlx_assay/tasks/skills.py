"""What a chat model is asked to do for `verify --behaviour`, and how each reply is judged.

The prompts are model-written, and share nothing with the calibration text. In a chat of several turns, the
earlier replies are the right ones, so that both models get the same prompt.
"""

import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.resources import files
from itertools import takewhile
from typing import Any, NamedTuple

from mlx_assay.log import logger

SAME_TOKENS, REPLY_TOKENS = 32, 96
RECALL_TOKENS, LONG_RECALL_TOKENS = 2048, 8192
_CALL_TOKENS, _ANSWER_TOKENS, _QUESTION_TOKENS = 64, 10, 128
_JSON_ROUNDS, _TOOL_ROUNDS, _DEPTHS, _DOCUMENTS = 4, 6, 5, 2
_LOOP_TOKENS, _LOOP_REPEATS = 8, 4
_CALL_ID = "call00001"
_WORDS = json.loads((files(__package__) / "texts" / "skills.json").read_text(encoding="utf-8"))

Message = dict[str, Any]


class Trial(NamedTuple):
    ids: list[int]
    limit: int
    """The most tokens to generate."""
    is_right: Callable[[str], bool] = bool
    part: str = ""
    """The round or the depth."""


def questions(tokenizer: Any) -> Iterator[Trial]:
    for question in _WORDS["questions"]:
        yield Trial(_prompt(tokenizer, [_user(question)]), REPLY_TOKENS)


def loops(reply: Sequence[int]) -> bool:
    runs = Counter(tuple(reply[at : at + _LOOP_TOKENS]) for at in range(len(reply) - _LOOP_TOKENS + 1))
    return max(runs.values(), default=0) >= _LOOP_REPEATS


def json_requests(tokenizer: Any) -> Iterator[Trial]:
    chat: list[Message] = []
    for at, (name, city) in enumerate(zip(_WORDS["people"], _WORDS["cities"], strict=False)):
        person, turn = {"name": name, "age": 23 + 3 * at, "city": city}, at % _JSON_ROUNDS
        ask = 'Reply with only a JSON object that has the keys "name", "age" and "city".'
        chat = [*(chat if turn else []), _user(f"{name} is {person['age']} and lives in {city}. {ask}")]
        yield Trial(
            _prompt(tokenizer, chat), _CALL_TOKENS, partial(is_json, set(person)), f"round {turn + 1}"
        )
        chat.append({"role": "assistant", "content": json.dumps(person)})


def is_json(keys: set[str], reply: str) -> bool:
    try:
        value = json.loads(re.sub(r"^```(json)?|```$", "", reply.strip()))
    except ValueError:
        return False
    return isinstance(value, dict) and value.keys() == keys


def tool_requests(tokenizer: Any) -> Iterator[Trial]:
    """Nothing, if the template does not show tools and calls."""
    facts = {"get_weather": "weather", "get_time": "local time", "get_population": "population"}
    tools = [_tool(name, fact) for name, fact in facts.items()]
    chat: list[Message] = []
    for at, city in enumerate(_WORDS["cities"]):
        name, turn = list(facts)[(at + at // _TOOL_ROUNDS) % len(facts)], at % _TOOL_ROUNDS
        chat = [*(chat if turn else []), _user(f"Look up the {facts[name]} in {city}.")]
        function = {"name": name, "arguments": {"city": city}}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        if not (pattern := _call_pattern(tokenizer, chat, calling, tools)):
            return
        yield Trial(
            _prompt(tokenizer, chat, tools=tools), _CALL_TOKENS, partial(_holds, pattern), f"round {turn + 1}"
        )
        found = {"weather": "light rain", "local time": f"{at + 1}:20", "population": f"{at + 2}0,000"}[
            facts[name]
        ]
        result = {"role": "tool", "name": name, "tool_call_id": _CALL_ID, "content": found}
        chat += [
            calling,
            result,
            {"role": "assistant", "content": f"The {facts[name]} in {city} is {found}."},
        ]


def _tool(name: str, fact: str) -> Message:
    city = {"city": {"type": "string", "description": "The name of the city."}}
    parameters = {"type": "object", "properties": city, "required": ["city"]}
    function = {"name": name, "description": f"Get the {fact} in a city.", "parameters": parameters}
    return {"type": "function", "function": function}


def _call_pattern(tokenizer: Any, chat: list[Message], calling: Message, tools: list[Message]) -> str | None:
    """The right call as the template writes it, with any id and no spaces. So no format needs a parser."""
    called, plain = (
        _rendered(tokenizer, [*chat, last], tools=tools)
        for last in (calling, {"role": "assistant", "content": "§"})
    )
    if not (called and plain and all(tool["function"]["name"] in plain for tool in tools)):
        return None
    call = called[_shared(called, plain) :]
    call = call[: len(call) - _shared(call[::-1], plain[::-1])]
    function = calling["tool_calls"][0]["function"]
    if not all(word in call for word in (function["name"], *function["arguments"].values())):
        return None
    # Some templates end a call with a stop token of its own, which a reply does not include.
    call = re.sub(r"(<\|[^<>]*\|>|<[a-z_|]+>)+$", "", "".join(call.split()))
    return re.escape(call).replace(_CALL_ID, r"[\w.:-]*")


def _shared(one: str, other: str) -> int:
    """The length of the start that both have."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def _holds(pattern: str, reply: str) -> bool:
    return re.search(pattern, "".join(reply.split())) is not None


def recall_requests(tokenizer: Any, tokens: int) -> Iterator[Trial]:
    """Logs of up to `tokens` tokens, each with two facts at each depth. The reply is begun for the model."""
    for number in range(_DOCUMENTS):
        draw = random.Random(number)
        answers = [(subject, values[number]) for subject, values in _WORDS["facts"].items()]
        answers = answers[::-1] if number % 2 else answers
        facts = [f"{subject.capitalize()} is {answer}." for subject, answer in answers]
        lines: list[str] = []
        room = tokens - _QUESTION_TOKENS - sum(len(_encode(tokenizer, f" {fact}")) for fact in facts)
        while True:
            line = " ".join(draw.choice(_WORDS[kind]) for kind in ("people", "chores", "times")) + "."
            if (room := room - len(_encode(tokenizer, f" {line}"))) < 0:
                break
            lines.append(line)
        if not lines:
            return
        count = len(lines)
        for at, fact in reversed(list(enumerate(facts))):
            lines.insert(count * (2 * at + 1) // (2 * len(facts)), fact)
        for at, (subject, answer) in enumerate(answers):
            chat = [_user(f"{' '.join(lines)}\n\nWhat is {subject}?")]
            ids = _prompt(tokenizer, chat, begun=f"{subject.capitalize()} is")
            depth = (at * _DEPTHS // len(answers) * 100 + 50) // _DEPTHS
            word = answer.split()[-1]
            yield Trial(ids, _ANSWER_TOKENS, partial(_holds, f"(?i){word}"), f"depth {depth}%")


def _prompt(tokenizer: Any, chat: list[Message], begun: str = "", **given: Any) -> list[int]:
    if text := _rendered(tokenizer, chat, add_generation_prompt=True, **given):
        return _encode(tokenizer, text + begun)
    turns = "".join(f"{turn['role'].title()}: {turn['content']}\n" for turn in chat)
    return tokenizer(f"{turns}Assistant: {begun}".rstrip(), verbose=False)["input_ids"]


def _rendered(tokenizer: Any, chat: list[Message], **given: Any) -> str | None:
    try:
        return tokenizer.apply_chat_template(chat, tokenize=False, enable_thinking=False, **given)
    except Exception:  # A template is a program, and may raise anything.
        logger.debug("The chat template raised:", exc_info=True)
        return None


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
