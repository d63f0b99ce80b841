"""Split off, build and run a multi-token prediction head with mlx-vlm's code.

Its `split` needs a local folder, holds the whole head in memory and writes the files itself. Its drafters
return only tokens. So this calls the splitter's steps, and a drafter's private `_forward_tokens`.
"""

import copy
import inspect
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_vlm import utils
from mlx_vlm.speculative import drafters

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

    def takes(self, name: str) -> bool:
        return self._splitter.select_keys(name, self._text)

    def sanitize(self, weights: dict[str, mx.array], *, is_mlx: bool) -> dict[str, mx.array]:
        return self._splitter.transform(dict(weights), self._text, is_mlx)

    def config(self) -> Config:
        """As `prepare` makes it."""
        splitter, text = self._splitter, self._text
        return {
            "model_type": splitter.output_model_type,
            "text_config": text,
            "block_size": splitter.depth(text) + splitter.block_size_extra,
            "tie_word_embeddings": bool(
                text.get("tie_word_embeddings", splitter.tie_word_embeddings_default)
            ),
        } | splitter.extra_config(text)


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
    modules = (sys.modules[kind.__module__] for kind in type(target.language_model).__mro__)
    if not any(
        "return_hidden" in inspect.getsource(each) for each in modules if each.__name__.startswith("mlx_vlm.")
    ):
        raise NotImplementedError("its definition of the model does not hand its states to a drafter")


def drafted_states(drafter: nn.Module, embeddings: mx.array, hidden: mx.array) -> mx.array:
    """What the shared head is given. `embeddings` are those of the tokens that follow the `hidden` states.

    All are `[1, tokens, hidden size]`.
    """
    vars(drafter).update(_input_embed=lambda _: embeddings, _cache=drafter.make_cache(), _next_position=0)
    drafter.pop("_cache", None)
    states = drafter._forward_tokens(mx.zeros(embeddings.shape[:2], mx.int32), hidden, mx.int32)
    return states[0] if isinstance(states, tuple) else states
