"""Put text that we do not trust into Markdown, where it must stay text."""

import html
import re

from mlx_assay.log import printable

# `$` starts maths on the Hub. A colon, `www.` and `@` can start a link or an emoji.
_ACTIVE = re.compile(r"[\\`*_\[\]|~#!$@{}]|:(?=\S)|(?<=www)\.|^[-+=]", re.IGNORECASE)
_LIST_NUMBER = re.compile(r"^(\d+)(?=[.)](?!\S))")


class Markdown(str):
    """Text that needs no more escaping."""


def as_text(value: object) -> Markdown:
    """For use within one line."""
    line = _ACTIVE.sub(r"\\\g<0>", printable(" ".join(str(value).split())))
    return Markdown(html.escape(_LIST_NUMBER.sub(r"\1\\", line), quote=False))


def as_block(text: str, language: str) -> Markdown:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return Markdown(f"{fence}{language}\n{text.strip()}\n{fence}")
