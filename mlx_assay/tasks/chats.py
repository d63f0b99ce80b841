"""Chats that reach the usual branches of a chat template."""

from typing import Any

from mlx_assay.tasks.text import conversation

REPLY = "Good morning."
_TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "The time of the next high tide.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "The port's name."}},
            "required": ["port"],
        },
    },
}


def sample_chats() -> dict[str, dict[str, Any]]:
    """The arguments of `apply_chat_template`, by a description of each chat."""
    question, reply = _turn("user", "When is high tide at Brest?"), _turn("assistant", REPLY)
    system = _turn("system", "Answer briefly.")
    calls = [
        {
            "id": f"call0000{index}",
            "type": "function",
            "function": {"name": "tide", "arguments": {"port": port}},
        }
        for index, port in enumerate(("Brest", "Cádiz"))
    ]
    calling = _turn("assistant", "", tool_calls=calls)
    results = [_turn("tool", "06:40", name="tide", tool_call_id=call["id"]) for call in calls]
    thoughts = [
        _turn("assistant", REPLY, reasoning_content="It is early."),
        _turn("assistant", f"<think>\nIt is early.\n</think>\n\n{REPLY}"),
    ]
    spaced = [_turn(role, " \n two  spaces,\ttab\r\n\n") for role in ("system", "user", "assistant", "user")]
    parts = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    chats = {
        "one message": [question],
        "a reply": [question, reply],
        "a system message": [system, question, reply, question],
        "many turns": [*conversation() * 4, question],
        "awkward whitespace": spaced[1:],
        "awkward whitespace in a system message": spaced,
        "an empty message": [_turn("user", "")],
        "a reply with reasoning": [question, thoughts[0]],
        "earlier reasoning": [question, thoughts[0], question, thoughts[1], question],
        "an image": [_turn("user", parts), _turn("assistant", parts[1:])],
    }
    with_tools = {
        "tools": [question],
        "tools and a system message": [system, question],
        "a tool call": [question, calling | {"tool_calls": calls[:1]}],
        "tool results": [question, calling, *results, reply, question],
    }
    documents = [{"title": "Tides", "text": "High tide is at 06:40."}]
    return (
        {label: {"conversation": chat} for label, chat in chats.items()}
        | {label: {"conversation": chat, "tools": [_TOOL]} for label, chat in with_tools.items()}
        | {"documents": {"conversation": [question], "documents": documents}}
    )


def _turn(role: str, content: Any, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}
