"""Find the prefixes that prompts share, and name each by a hash of all that its keys depend on."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_assay.quantize.kv.decoding.request import Prompt

# A prefix is read in a call of its own, which must save the reading of this many tokens.
_WORTH_A_CALL = 32


class Prefix(NamedTuple):
    digest: bytes
    length: int


def images_end(prompt: Prompt) -> int:
    """The tokens that must be read in one call with the pixels. Our models mark an image by negative ids."""
    return int(np.flatnonzero(np.array(prompt.ids) < 0).max(initial=-1)) + 1


def shared_prefixes(prompts: Sequence[Prompt], rope_sets: Sequence[int]) -> list[tuple[int, list[Prefix]]]:
    """Each prompt's index and prefixes, shortest first. Prompts that share a prefix come together.

    A prefix leaves out at least a prompt's last token, and never ends before its images do. The weights, an
    adapter and the KV setting are not hashed, since a pool serves one model under one setting.
    """
    contexts = [_context(prompt, rope_set) for prompt, rope_set in zip(prompts, rope_sets, strict=True)]
    # Not by the digests, which differ between ranks: only the first has the pixels.
    ranks = {context: rank for rank, context in enumerate(dict.fromkeys(contexts))}
    order = sorted(range(len(prompts)), key=lambda index: (ranks[contexts[index]], prompts[index].ids))
    ids = [np.array(prompts[index].ids[:-1], np.int64) for index in order]
    common = np.array([_in_common(*pair) for pair in pairwise(ids)], np.int64)
    for at, (index, following) in enumerate(pairwise(order)):
        ends = max(images_end(prompts[index]), images_end(prompts[following]))
        if contexts[index] != contexts[following] or common[at] < ends:
            common[at] = 0
    chains: list[list[Prefix]] = [[] for _ in order]
    stack: list[tuple[int, int, list[Prefix]]] = [(0, len(order), [])] if order else []
    while stack:
        start, stop, chain = stack.pop()
        if stop - start == 1:
            chains[start] = chain
            continue
        length = int((between := common[start : stop - 1]).min())
        digest, before = chain[-1] if chain else (contexts[order[start]], 0)
        if (length - before) * len(between) >= _WORTH_A_CALL:
            digest = hashlib.sha256(digest + ids[start][before:length].tobytes()).digest()
            chain = [*chain, Prefix(digest, length)]
        cuts = (start + 1 + np.flatnonzero(between == length)).tolist()
        stack += [(*edges, chain) for edges in pairwise([start, *cuts, stop])]
    return list(zip(order, chains, strict=True))


def _context(prompt: Prompt, rope_set: int) -> bytes:
    digest = hashlib.sha256(str(rope_set).encode())
    for name, array in sorted(prompt.media.items()):
        digest.update(f"{name}{array.shape}{array.dtype}".encode())
        digest.update(np.asarray(mx.contiguous(array).flatten().view(mx.uint8)).data)
    return digest.digest()


def _in_common(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
