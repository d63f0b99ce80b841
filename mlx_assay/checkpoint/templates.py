"""Find a checkpoint's chat templates, and read from one which token ends the assistant's turn.

Nothing here runs a template. Conversion must not import transformers, whose sandbox that would need.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.text import read_text

TOKENIZER_CONFIG = "tokenizer_config.json"
JINJA_FILE = "chat_template.jinja"
DEFAULT = "default"
EOS_VARIABLE = "eos_token"
# Where each reader looks. The first place that holds any template hides the others.
TOKENIZER_PLACES = (JINJA_FILE, TOKENIZER_CONFIG)
PROCESSOR_PLACES = ("processor_config.json", "chat_template.json", *TOKENIZER_PLACES)


class Template(NamedTuple):
    file: str
    name: str
    text: Any
    """A string, unless the file is wrong."""

    @property
    def place(self) -> str:
        return JINJA_FILE if self.file.endswith(".jinja") else self.file


def stored_templates(checkpoint: Checkpoint) -> list[Template]:
    """Every template in every file, those that another file hides too."""
    found = []
    for file in checkpoint.companions:
        path = PurePosixPath(file)
        if file == JINJA_FILE or path.match("additional_chat_templates/*.jinja"):
            name = DEFAULT if file == JINJA_FILE else path.stem
            found.append(Template(file, name, read_text(checkpoint.source.path(file))))
        elif file in PROCESSOR_PLACES and (stored := checkpoint.json(file).get("chat_template")):
            found += [Template(file, name, text) for name, text in _by_name(stored).items()]
    return found


def _by_name(stored: Any) -> dict[str, Any]:
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        return {str(entry.get("name")): entry.get("template") for entry in stored}
    return stored if isinstance(stored, dict) else {DEFAULT: stored}


def in_use(templates: list[Template], places: tuple[str, ...]) -> dict[str, Template]:
    """The templates that a reader of these places takes, by name."""
    first = next((place for place in places if any(each.place == place for each in templates)), None)
    return {each.name: each for each in templates if each.place == first}


def turn_end(template: str, special: Collection[str], stops: Collection[str]) -> str | None:
    """The special token that follows the assistant's words, unless one of `stops` does, or it is unclear."""
    stops = {*stops, EOS_VARIABLE}
    written = sorted(
        (token for token in {*special, EOS_VARIABLE} if token in template), key=len, reverse=True
    )
    tokens = re.compile("|".join(map(re.escape, written)))
    # Most templates plainly end a message with a stop, and need no parsing.
    following = (tokens.search(part) for part in template.split("content")[1:])
    if not written or any(match and match[0] in stops for match in following):
        return None
    ends = {match[0] for text in _after_replies(template) if (match := tokens.match(text))}
    return ends.pop() if len(ends) == 1 and ends.isdisjoint(stops) else None


def _after_replies(template: str) -> list[str]:
    """Each text that can come straight after the content of an assistant's message with no tool call."""
    from jinja2 import Environment, TemplateSyntaxError, nodes

    found: list[str] = []

    def walk(node: Any, after: bool) -> bool:
        """`after` is whether the content was the last thing written. Returns the same for the node's end."""
        match node:
            case list():
                for child in node:
                    after = walk(child, after)
            case nodes.Output(nodes=parts) | nodes.Concat(nodes=parts):
                return walk(parts, after)
            case nodes.Add():
                return walk([node.left, node.right], after)
            case nodes.If():
                ends = []
                for branch in (node, *node.elif_):
                    if (holds := _holds(branch.test)) is not False:
                        ends.append(walk(branch.body, after))
                    if holds:
                        return any(ends)
                return any([*ends, walk(node.else_, after)])
            case nodes.CondExpr():
                return walk(nodes.If(node.test, [node.expr1], [], [node.expr2]), after)
            case nodes.For():
                # What follows the loop over the messages belongs to the next turn.
                return walk(node.body, after) and any("content" in word for word in _words(node.iter))
            case nodes.Assign():
                walk(node.node, False)
            case nodes.Macro() | nodes.AssignBlock():
                walk(node.body, False)
            case nodes.TemplateData(data=text) | nodes.Const(value=str(text)):
                if after and text.strip():
                    found.append(text.lstrip())
                    return False
            case nodes.Name(name="eos_token"):
                return walk(nodes.Const(EOS_VARIABLE), after)
            case nodes.Expr():
                return any(re.fullmatch(r"(?!reason|think)\w*content|text", word) for word in _words(node))
        return after

    # transformers' own tag, which only marks the assistant's words.
    plain = re.sub(r"(\{%-?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if 1"), template)
    try:
        walk(Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain).body, False)
    except (TemplateSyntaxError, RecursionError):
        return []
    return found


def _holds(test: Any) -> bool | None:
    """A condition's value for an assistant's message with no tool call. None if it may be either."""
    from jinja2 import nodes

    match test:
        case nodes.Not():
            return None if (inner := _holds(test.node)) is None else not inner
        case nodes.And() | nodes.Or():
            sides, deciding = (_holds(test.left), _holds(test.right)), isinstance(test, nodes.Or)
            return deciding if deciding in sides else None if None in sides else not deciding
        case nodes.Compare(ops=[nodes.Operand(op="eq" | "ne" | "in" | "notin" as op, expr=other)]):
            if "role" in _words(test.expr) and isinstance(other, nodes.Literal):
                return ("assistant" in _words(other)) == (op in ("eq", "in"))
    return False if "tool_calls" in _words(test) and "none" not in _words(test) else None


def _words(node: Any) -> Iterator[str]:
    """The names, attributes and strings in an expression."""
    yield from (value for _, value in node.iter_fields() if isinstance(value, str))
    for child in node.iter_child_nodes():
        yield from _words(child)
