"""Progress bars and notices, on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CONTROL_CHARACTERS = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"
}


def printable(text: str) -> str:
    """Escape what a terminal would obey: names and tokens come from files that we do not trust."""
    return text.translate(_CONTROL_CHARACTERS)


def notice(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar with a time estimate. A log gets one line in place of the bar."""
    if not sys.stderr.isatty():
        notice(description)
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(printable(description)), total=total)
        yield lambda amount: bar.advance(task, amount)
