"""Split off, build and run a multi-token prediction head with mlx-vlm's code.

Its `split` needs a local folder, holds the whole head in memory and writes the files itself. Its drafters
return only tokens. So this calls the splitter's steps, and a drafter's private `_forward_tokens`
or the links of its chain.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_vlm import utils
from mlx_vlm.speculative import drafters
from mlx_vlm.speculative.drafters.mtp_split import MTPSplitter

from mlx_assay.errors import InputError

Config = dict[str, Any]


class HeadSplitter:
    def __init__(self, config: Config) -> None:
        """`config` is the whole model's, with no quantization."""
        config = copy.deepcopy(config)
        splitter = drafters.get_mtp_splitter(source_config=config)
        if splitter is None:
            raise InputError(f"mlx-vlm drafts with no head of a {config['model_type']} model.")
        self._splitter, self._text = splitter, splitter.read_text_config(config)
        # It may be a path on the machine that saved the model.
        self._text.pop("_name_or_path", None)
        # One that chooses no names reads a file of the head's own, whose names have no prefix.
        self._is_bare = type(splitter).select_keys is MTPSplitter.select_keys

    def takes(self, name: str) -> bool:
        return name.startswith("mtp.") if self._is_bare else self._splitter.select_keys(name, self._text)

    def sanitize(self, weights: dict[str, mx.array], *, is_mlx: bool) -> dict[str, mx.array]:
        named = {name.removeprefix("mtp.") if self._is_bare else name: each for name, each in weights.items()}
        return self._splitter.transform(named, self._text, is_mlx)

    def config(self, shapes: Mapping[str, tuple[int, ...]], *, is_mlx: bool) -> Config:
        """As `prepare` makes it, for a head whose tensors have these shapes."""
        splitter, text = self._splitter, self._text
        # DeepSeek's DSpark splitter counts the head's stages as it renames them. Nothing is computed.
        if type(splitter).extra_config is not MTPSplitter.extra_config:
            self.sanitize({name: mx.zeros(shape) for name, shape in shapes.items()}, is_mlx=is_mlx)
        return {
            "model_type": splitter.output_model_type,
            "text_config": text,
            "block_size": splitter.depth(text) + splitter.block_size_extra,
            "tie_word_embeddings": bool(
                text.get("tie_word_embeddings", splitter.tie_word_embeddings_default)
            ),
        } | splitter.extra_config(text)


def kept_in_floats(config: Config, names: Iterable[str]) -> frozenset[str]:
    """The modules that mlx-vlm does not quantize in this model's head. A drafter may slice their weights."""
    splitter = drafters.get_mtp_splitter(source_config=config) or MTPSplitter()
    return frozenset(name.removesuffix(".weight") for name in names if not splitter.should_quantize_key(name))


def build_drafter(config: Config) -> nn.Module:
    definition, name = utils.get_model_and_args(config)
    if not hasattr(definition, "Model"):
        raise InputError(f"mlx-vlm splits off a {name} head, and has no code that runs it.")
    return definition.Model(definition.ModelConfig.from_dict(copy.deepcopy(config)))


def open_drafter(folder: Path) -> tuple[nn.Module, str]:
    """As `--draft-model` does, with no weight read. The second value is the kind of drafting."""
    return drafters.load_drafter(str(folder), lazy=True)


def pair_with_target(drafter: nn.Module, kind: str, folder: Path) -> None:
    """Raise whatever mlx-vlm raises if it cannot open the model, or use this drafter for it."""
    target = utils.load_model(folder, lazy=True)
    drafters.validate_drafter_compatibility(target, drafter, kind)
    drafter.reset(target)
    # Drafting asks a model for its states with this argument, which some of its definitions swallow.
    asked = "return_hidden" if kind == "mtp" else "capture_layer_ids"
    modules = (sys.modules[base.__module__] for base in type(target.language_model).__mro__)
    if not any(asked in inspect.getsource(each) for each in modules if each.__name__.startswith("mlx_vlm.")):
        raise NotImplementedError("its definition of the model does not hand its states to a drafter")


def drafted_states(drafter: nn.Module, embeddings: mx.array, hidden: mx.array) -> mx.array:
    """What the shared head is given. `embeddings` are those of the tokens that follow the `hidden` states.

    All are `[1, tokens, hidden size]`. The states of a chain of heads follow one another as tokens do.
    """
    vars(drafter).update(_cache=drafter.make_cache(), _next_position=0)
    drafter.pop("_cache", None)
    if drafter.config.model_type == "granite_docling_mtp":
        links = zip(drafter.layers, drafter._cache, strict=True)
        return _chained([partial(link.predict, cache=cache) for link, cache in links], embeddings, hidden)
    if drafter.config.model_type == "inkling_mtp":
        # Its embeddings are handed over in place of the tokens.
        drafter._input_embed = lambda given: given
        step = partial(drafter._forward_seq, token_dtype=embeddings.dtype)
        blocks = [partial(step, block_idx=index) for index in range(len(drafter.blocks))]
        return drafter.norm(_chained(blocks, embeddings, hidden))
    drafter._input_embed = lambda _: embeddings
    states = drafter._forward_tokens(mx.zeros(embeddings.shape[:2], mx.int32), hidden, mx.int32)
    return states[0] if isinstance(states, tuple) else states


def _chained(links: Sequence[Callable[..., mx.array]], embeddings: mx.array, hidden: mx.array) -> mx.array:
    chain = []
    for link in links:
        chain.append(link(embeddings, hidden))
        embeddings, hidden = embeddings[:, 1:], chain[-1][:, :-1]
    return mx.concatenate(chain, axis=1)
