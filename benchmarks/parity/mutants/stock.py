"""What stock mlx-lm does with a folder. A mutant matters if it is treated otherwise than its parent."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np

from benchmarks.parity.mutants.parents import CONTEXT, TEXT, VOCABULARY

MATTERS_FROM_KL = 0.01
"""In nats, at any one position. It was fixed before the first mutant was made."""

# Every token of the vocabulary, in a prompt that fills the context.
_PROMPT = np.resize(np.random.default_rng(0).permutation(VOCABULARY), (1, CONTEXT))
_TEXTS = [
    TEXT[:3000],
    "  Two  spaces,\ta tab,\r\n\n\nand WE'LL see it's 1234567.89!  ",
    "Café and Cafe\u0301, ﬁne Ａ², Straße, Привет, 你好，世界, مرحبا, 🙂👍🏽\u00a0\x00",
    "<s>a</s> <pad> b<|turn|> user <|end|>\n x<think> y </think>z <tool_call> {} </tool_call> <THINK>",
    "".join(map(chr, range(1, 256))),
    "",
]
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Größe", "parameters": {"type": "object"}}}
    for name in ("measure", "search")
]
_CALLS = [
    {"type": "function", "function": {"name": "measure", "arguments": {"of": "Tür", "times": 2}}},
    {"type": "function", "function": {"name": "search", "arguments": '{"for": "doors"}'}},
]


def _say(role: str, content: str | None, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


_SYSTEM, _USER, _REPLY = (
    _say("system", "Be Brief."),
    _say("user", " How Wide? \n"),
    _say("assistant", "Wide."),
)
_THOUGHT = _say("assistant", "Very.", reasoning_content="Let Me see.")
_CHATS = [
    [_USER],
    [_SYSTEM, _USER, _REPLY, _SYSTEM, _USER],
    [_USER, _THOUGHT, _USER, _THOUGHT],
    [_USER, _THOUGHT, _USER],
    [_USER, _say("assistant", "<think>Hm.</think>Quite."), *[_USER, _REPLY] * 6, _USER],
    [_USER, _say("assistant", None, tool_calls=_CALLS), _say("tool", "90 cm"), _say("tool", "None")],
    [_USER, _say("assistant", "Wait.", tool_calls=_CALLS[:1]), _say("tool", "90 cm"), _REPLY, _USER],
]


def _tried(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # A panic in tokenizers is no Exception.
        return None


def _log_probabilities(model: Any) -> np.ndarray:
    """In float32, so that 16-bit rounding does not turn a harmless edit into a difference."""
    model.set_dtype(mx.float32)
    logits = model(mx.array(_PROMPT))[0]
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))


def _streamed(tokenizer: Any, ids: list[int]) -> str:
    detokenizer = tokenizer.detokenizer
    for token in ids:
        detokenizer.add_token(token)
    detokenizer.finalize()
    return detokenizer.text


def _chats(tokenizer: Any) -> list[str | None]:
    thinking = ({}, {"enable_thinking": True}, {"enable_thinking": False})
    render = partial(tokenizer.apply_chat_template, tokenize=False)
    # A template that does not compile would be compiled again for each chat.
    if _tried(partial(render, _CHATS[0], add_generation_prompt=True)) is None:
        return []
    return [
        _tried(partial(render, chat, tools=tools, add_generation_prompt=prompts, **thinks))
        for chat, tools, prompts, thinks in product(_CHATS, (None, _TOOLS), (True, False), thinking)
    ]


def observe(folder: Path, edited: str = "") -> dict[str, Any] | None:
    """None if the folder does not load. An entry is None if mlx-lm raised.

    `edited` starts with the name of the edited file or tensor. What that cannot reach is left out, for speed.
    """
    if (loaded := _tried(lambda: mlx_lm.load(str(folder)))) is None:
        return None
    (model, tokenizer), ids = loaded, _PROMPT[0].tolist()
    known = _tried(lambda: [token for token in ids if token < len(tokenizer)]) or []
    actions = {
        "logits": lambda: _log_probabilities(model),
        "token ids": lambda: [tokenizer.encode(text) for text in (*_TEXTS, tokenizer.decode(known))],
        "decoding": lambda: [
            *(tokenizer.decode(known, skip_special_tokens=skips) for skips in (False, True)),
            _streamed(tokenizer, known),
            _streamed(tokenizer, tokenizer.encode(_TEXTS[1], add_special_tokens=False)),
        ],
        "chats": lambda: _chats(tokenizer),
        "stop ids": lambda: set(tokenizer.eos_token_ids),
    }
    if edited.startswith(("tokenizer", "chat_template")):
        del actions["logits"]
    elif edited and ".json" not in edited:
        actions = {"logits": actions["logits"]}
    return {name: _tried(action) for name, action in actions.items()}


def differences(parent: dict[str, Any], mutant: dict[str, Any] | None) -> list[str]:
    if mutant is None:
        return ["does not load"]
    found = [name for name in mutant if name != "logits" and mutant[name] != parent[name]]
    expected, logits = parent["logits"], mutant.get("logits", parent["logits"])
    if logits is None or logits.shape != expected.shape:
        return ["does not run", *found]
    kl = (np.exp(expected) * (expected - logits)).sum(-1).max()
    return found if kl <= MATTERS_FROM_KL else [f"logits (KL {kl:.2g})", *found]
