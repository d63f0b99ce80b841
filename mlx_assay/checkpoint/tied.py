"""A head that a checkpoint stores although its config ties it to the embedding."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from mlx_assay.checkpoint.config import with_setting
from mlx_assay.checkpoint.reader import Checkpoint
from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.errors import InputError

TIE = "tie_word_embeddings"
_HEAD = re.compile(r"((^|\.)(lm_head(\.linear)?|embed_out|unembed)|^output)\.weight$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|(tok_|word_)?embeddings?|wte)\.weight$")
_OTHER_TOWERS = re.compile(r"vision|visual|audio|mtp")
_SAMPLE = 4096
_BLOCK = 1 << 21


def with_tie_settled(checkpoint: Checkpoint, is_tied: bool) -> Checkpoint:
    """Drop a stored head that equals the embedding, and use one that differs, as transformers does."""
    tensors = dict(checkpoint.tensors)
    head, embedding = head_name(tensors), embedding_name(tensors)
    notes = checkpoint.notes
    if is_tied and head and embedding:
        pair = tensors[embedding], tensors[head]
        is_local = all(checkpoint.source.is_local(checkpoint.shard_of[name]) for name in (head, embedding))
        is_tied = _look_equal(*pair) and (not is_local or _are_equal(*pair))
        if is_tied:
            del tensors[head]
            tensors[embedding] = pair[0] if is_local else _checked_as_read(*pair, head)
        else:
            notes += (f"{head} differs from the embedding that the config ties it to, so both are kept.",)
    elif is_tied and head and "model.norm.weight" in tensors:
        # safetensors' save_model keeps one name of each shared tensor, the first in the alphabet.
        checkpoint = checkpoint.renamed(lambda name: "model.embed_tokens.weight" if name == head else name)
        tensors = checkpoint.tensors
    config = with_setting(checkpoint.config, TIE, is_tied)
    return replace(checkpoint, config=config, tensors=tensors, notes=notes)


def has_head(tensors: Collection[str]) -> bool:
    return head_name(tensors) is not None


def head_name(tensors: Collection[str]) -> str | None:
    return _shortest_match(_HEAD, tensors)


def embedding_name(tensors: Collection[str]) -> str | None:
    return _shortest_match(_EMBEDDING, tensors)


def base_prefix(tensors: Collection[str]) -> str | None:
    """What the names of the decoder's tensors start with, such as `model.`. None if it has no embedding."""
    embedding = embedding_name(tensors)
    return None if embedding is None else re.sub(r"[^.]+\.weight$", "", embedding)


def _shortest_match(pattern: re.Pattern, tensors: Collection[str]) -> str | None:
    names = (name for name in tensors if pattern.search(name) and not _OTHER_TOWERS.search(name))
    return min(names, key=len, default=None)


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    if first.dtype != second.dtype:
        return np.array_equal(first.astype(np.float32), second.astype(np.float32))
    bits = f"u{first.itemsize}"
    return np.array_equal(first.view(bits), second.view(bits))


def _look_equal(first: LazyTensor, second: LazyTensor) -> bool:
    """Compare only the start and the end. Tokens that training added are at the end."""
    ends = [(0, min(_SAMPLE, first.size)), (max(first.size - _SAMPLE, 0), first.size)]
    return first.shape == second.shape and all(_same(first.peek(*end), second.peek(*end)) for end in ends)


def _are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    blocks = ((start, min(start + _BLOCK, first.size)) for start in range(0, first.size, _BLOCK))
    return all(_same(first.read_flat(*block), second.read_flat(*block)) for block in blocks)


def _checked_as_read(embedding: LazyTensor, head: LazyTensor, name: str) -> LazyTensor:
    """Compare the rest when it is read, because planning downloads no weights."""

    def read(start: int, stop: int) -> np.ndarray:
        values = embedding.read_flat(start, stop)
        if not _same(values, head.read_flat(start, stop)):
            raise InputError(
                f"{name} differs from the embedding that the config ties it to, which only the download "
                "showed. Run the command again, without --stream: it will keep both."
            )
        return values

    return LazyTensor(embedding.shape, embedding.dtype, read)
