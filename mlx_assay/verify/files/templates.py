"""Compare chat templates: by text, then by syntax tree. Chats only show the user what a difference does."""

from collections.abc import Iterator
from itertools import product, zip_longest
from typing import Any

from mlx_assay.checkpoint.templates import DEFAULT, PROCESSOR_PLACES, TOKENIZER_PLACES, Template, in_use
from mlx_assay.log import logger
from mlx_assay.tasks.chats import REPLY, sample_chats
from mlx_assay.verify.finding import Finding, failed

_PLACE = "chat_template"
_SHOWN = 40


def template_findings(
    ours: list[Template], theirs: list[Template], tokenizer: Any, *, has_processor: bool
) -> Iterator[Finding]:
    """`tokenizer` is the source's. It renders both sides, so that only the templates differ."""
    readers = (TOKENIZER_PLACES, PROCESSOR_PLACES) if has_processor else (TOKENIZER_PLACES,)
    used = [each for places in readers for each in in_use(ours, places).values()]
    inherited = [each for each in ours if each in theirs and each not in used]
    for template in ours:
        if error := _compile_error(template.text):
            cause = f"The {_named(template)} does not compile: {error}."
            if template in inherited:
                yield Finding("warning", "chat template", f"{cause} Another file hides it, as in the source.")
                continue
            advice = " The source's has the same fault. Mend it there." if template in theirs else ""
            yield failed(_PLACE, "template", cause + advice)
            return
    if difference := next(_differences(ours, theirs, readers, inherited, tokenizer), None):
        yield failed(_PLACE, "template", difference)
    elif not ours:
        yield Finding("passed", "chat template", "The source has none.")
    elif all(isinstance(_render(tokenizer, t.text, chat), Exception) for t in ours for chat in _greetings()):
        yield Finding(
            "warning", "chat template", "The chat template raises on a plain message, as the source's does."
        )
    else:
        yield Finding("passed", "chat template", "It is the source's, and it compiles.")


def _differences(
    ours: list[Template],
    theirs: list[Template],
    readers: tuple[tuple[str, ...], ...],
    inherited: list[Template],
    tokenizer: Any,
) -> Iterator[str]:
    for places in readers:
        for name in in_use(theirs, places).keys() - in_use(ours, places).keys():
            yield f"The source's {_named(in_use(theirs, places)[name])} is missing."
    # Saving a tokenizer or a processor moves its template to another file.
    sources = [
        each for places in (TOKENIZER_PLACES, PROCESSOR_PLACES) for each in in_use(theirs, places).values()
    ]
    for template in ours:
        if template in inherited:
            continue
        candidates = [each.text for each in sources if each.name == template.name]
        if not candidates:
            yield f"The source has no such template as the {_named(template)}."
        elif not any(_is_same(template.text, text) for text in candidates):
            yield f"The {_named(template)} {_effect(template.text, candidates[0], tokenizer)}"


def _named(template: Template) -> str:
    name = "" if template.name == DEFAULT else f" {template.name[:_SHOWN]!r}"
    return f"chat template{name} in {template.file}"


def _compile_error(text: Any) -> str | None:
    from mlx_assay.upstream.transformers.readings import template_tree

    if not isinstance(text, str):
        return "it is not text"
    try:
        template_tree(text)
    except Exception as error:  # Jinja's own errors, and Python's on the code that Jinja makes.
        line = f" (line {error.lineno})" if hasattr(error, "lineno") else ""
        return " ".join(str(error).split())[:200].rstrip(".") + line
    return None


def _is_same(ours: str, theirs: Any) -> bool:
    from mlx_assay.upstream.transformers.readings import template_tree

    if ours == theirs:
        return True
    return not _compile_error(theirs) and _meaning(template_tree(ours), {}) == _meaning(
        template_tree(theirs), {}
    )


def _meaning(node: Any, loops: dict[str, int]) -> Any:
    """A syntax tree, less what cannot change its output.

    That is how text is cut into pieces, the names of loop variables, and `a.b` for `a['b']`.
    """
    from jinja2 import nodes

    match node:
        case list():
            parts: list[Any] = []
            for child in node:
                if not isinstance(child, nodes.Output):
                    parts.append(_meaning(child, loops))
                    continue
                for part in (_meaning(each, loops) for each in child.nodes):
                    if part[0] != "text":
                        parts.append(("write", part))
                    elif parts and parts[-1][0] == "write text":
                        parts[-1] = ("write text", parts[-1][1] + part[1])
                    elif part[1]:
                        parts.append(("write text", part[1]))
            return parts
        case nodes.TemplateData(data=text) | nodes.Const(value=str(text)):
            return "text", text
        case nodes.Const():
            return "constant", repr(node.value)
        case nodes.Name() if node.name in loops:
            return "loop variable", loops[node.name]
        # The two spellings differ only where a value has both an item and an attribute of that name.
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=str(key))) if not hasattr({}, key):
            return "item", _meaning(node.node, loops), key
        case nodes.For(target=nodes.Name(name=name)):
            inner = loops | {name: 1 + max(loops.values(), default=0)}
            outside = [_meaning(part, loops) for part in (node.iter, node.else_, node.recursive)]
            return "for", outside, _meaning(node.test, inner), _meaning(node.body, inner)
        case nodes.Node():
            return type(node).__name__, [_meaning(value, loops) for _, value in node.iter_fields()]
    return "value", node


def _effect(ours: str, theirs: Any, tokenizer: Any) -> str:
    for (label, chat), prompt, thinking in product(
        sample_chats().items(), (True, False), (None, True, False)
    ):
        options = {"add_generation_prompt": prompt} | (
            {} if thinking is None else {"enable_thinking": thinking}
        )
        got, wanted = (_render(tokenizer, text, chat | options) for text in (ours, theirs))
        case = label + {None: "", True: ", with thinking on", False: ", with thinking off"}[thinking]
        if isinstance(got, str) and isinstance(wanted, str) and got != wanted:
            start = next(i for i, (a, b) in enumerate(zip_longest(got, wanted)) if a != b)
            got, wanted = (text[start : start + _SHOWN] for text in (got, wanted))
            return f"writes another prompt for {case}: {got!r} where the source's has {wanted!r}."
        if isinstance(got, str) != isinstance(wanted, str):
            return f"{'accepts' if isinstance(got, str) else 'raises on'} {case}, unlike the source's."
    return (
        "is another program than the source's. No sample chat shows a difference, but other chats may. "
        "Copy in the source's."
    )


def rendered_turn_end(template: Template, tokenizer: Any) -> int | None:
    """The id of the special token that the template writes straight after the assistant's last words."""
    for chat in _greetings(REPLY):
        text = _render(tokenizer, template.text, chat)
        if isinstance(text, str) and REPLY in text:
            rest = text.rpartition(REPLY)[2].lstrip()
            tokens = tokenizer.added_tokens_decoder
            ends = [
                index for index, token in tokens.items() if token.special and rest.startswith(token.content)
            ]
            return max(ends, key=lambda index: len(tokens[index].content), default=None)
    return None


def _greetings(*reply: str) -> Iterator[dict[str, Any]]:
    """A short chat with strings, as a tokenizer takes it, and with lists of parts, as a processor does."""
    turns = list(zip(("user", "assistant"), ("Hello", *reply), strict=False))
    yield {"conversation": [{"role": role, "content": text} for role, text in turns]}
    yield {
        "conversation": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    }


def _render(tokenizer: Any, template: Any, chat: dict[str, Any]) -> str | Exception:
    """transformers runs the template in its sandbox."""
    try:
        return tokenizer.apply_chat_template(**chat, chat_template=template, tokenize=False)
    except Exception as error:  # A template is a program, and may raise anything.
        logger.debug("The chat template raised:", exc_info=True)
        return error
