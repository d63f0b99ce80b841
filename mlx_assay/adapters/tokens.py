"""The tokens of a text of any length, in bounded memory.

A tokenizer takes some 250 bytes for each byte that it is given at once. So a long text is given in pieces
that overlap, and two pieces are joined where they agree. That needs neither whitespace nor offsets.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

_PIECE = 1 << 15
_OVERLAP = 1 << 10
# In a run of digits or of one letter, a piece must start in step with the tokens before it.
_STARTS_TRIED = 128


def token_ids(tokenizer: Any, text: str, *, add_special_tokens: bool = True) -> Iterator[int]:
    """Those of `tokenizer.encode`. Where two pieces never agree, the text is cut between them."""
    encode = partial(tokenizer.encode, verbose=False)
    if len(text) <= _PIECE:
        yield from encode(text, add_special_tokens=add_special_tokens)
        return
    bare = partial(encode, add_special_tokens=False)
    sample, framed = bare("a"), encode("a", add_special_tokens=add_special_tokens)
    opening = next(at for at in range(len(framed) + 1) if framed[at : at + len(sample)] == sample)
    yield from framed[:opening]
    end, pending = _PIECE, bare(text[:_PIECE])
    while end < len(text):
        settled, pending = _joined(bare, text, end, pending)
        yield from settled
        end += _PIECE
    yield from pending
    yield from framed[opening + len(sample) :]


def _joined(
    encode: Callable[[str], list[int]], text: str, end: int, pending: list[int]
) -> tuple[list[int], list[int]]:
    """`pending` reaches to `end`. Returns those of them that stand, and the tokens on to the next end."""
    for start in range(end - _OVERLAP, end - _OVERLAP - _STARTS_TRIED, -1):
        overlap = encode(text[start:end])
        # Its first quarter lacks the text before it, and its second half may change with the text after it.
        shared, unsettled = len(overlap) * 3 // 4, len(overlap) // 2
        if unsettled and pending[-shared:] == overlap[-shared:]:
            following, known = encode(text[start : end + _PIECE]), len(overlap) - unsettled
            if following[:known] == overlap[:known]:
                return pending[:-unsettled], following[known:]
            break
    return pending, encode(text[end : end + _PIECE])
