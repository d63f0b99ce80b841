"""Notices and progress bars, on stderr.

Notices go through the standard logger `mlx_assay`. A program can change its level, or replace its handler.
"""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A traceback quotes other libraries' messages, which may quote a request.
_TOKEN = re.compile(r"\bhf_(oauth_[\w.-]+|[A-Za-z0-9]{30,})")
_CONTROL_CHARACTERS = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"
}


def printable(text: str) -> str:
    """Escape what a terminal would obey: names and tokens come from files that we do not trust."""
    return text.translate(_CONTROL_CHARACTERS)


def without_tokens(text: str) -> str:
    return _TOKEN.sub("hf_…", text)


class _Terminal(logging.Handler):
    """Unlike a StreamHandler, it follows `sys.stderr` when a progress bar or a program replaces that."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(without_tokens(self.format(record))), file=sys.stderr, flush=True)


logger = logging.getLogger("mlx_assay")
logger.addHandler(_Terminal())
logger.setLevel(logger.level or logging.INFO)
# Other packages give the root logger a handler when they are imported, which would print each line twice.
logger.propagate = False


def notice(text: str) -> None:
    logger.info("%s", text)


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar with a time estimate. A log gets one line in place of the bar."""
    if not (sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)):
        notice(description)
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(printable(description)), total=total)
        yield lambda amount: bar.advance(task, amount)
