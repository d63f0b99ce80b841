"""A range of a model's layers, run as a model of its own.

An mlx-lm model is run by its own forward code, with the absent layers replaced, so that its masks and
scales stay its own.
"""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.arrays import mlx_dtype
from mlx_assay.errors import InputError
from mlx_assay.models.assembly import assemble, folder_config, lazy_weights
from mlx_assay.models.decoder import CausalLM
from mlx_assay.models.parts.ranges import PART_FILE, LayerRange, depth_of, is_tied, read_part_file
from mlx_assay.models.registry import family_for

_EMBEDDINGS = ("embed_tokens", "word_embeddings")


class StockLayers(nn.Module):
    def __init__(self, whole: nn.Module, held: LayerRange) -> None:
        super().__init__()
        self.whole, self.held = whole, held
        self._kinds = [type(cache) for cache in make_prompt_cache(whole)]
        self._incoming = _Incoming()
        for index, layer in enumerate(whole.model.layers):
            if index not in held.layers:
                whole.model.layers[index] = _Gap(layer, self._incoming if index < held.layers.start else None)
        if whole.model.keys().isdisjoint(_EMBEDDINGS):
            whole.model.embed_tokens = whole.model.word_embeddings = _NoEmbedding()
        if not held.is_last:
            # It is never reached, but a model may look it up before it runs the layers.
            whole.lm_head = nn.Identity()

    def __call__(self, inputs: mx.array, cache: list[Any] | None) -> mx.array:
        ids = inputs if self.held.is_first else mx.zeros(inputs.shape[:2], mx.int32)
        self._incoming.hidden = inputs
        try:
            return self.whole(ids, cache=cache and self._for_every_layer(cache))
        except _Outgoing as outgoing:
            return outgoing.args[0]
        finally:
            self._incoming.hidden = None

    def _for_every_layer(self, cache: list[Any]) -> list[Any]:
        """A model makes each mask from some layer's cache, so an absent layer shows ours of its kind."""
        ours = dict(zip(self.held.layers, cache, strict=True))
        of_kind = {self._kinds[index]: layer_cache for index, layer_cache in ours.items()}
        return [ours.get(index, of_kind.get(kind)) for index, kind in enumerate(self._kinds)]

    @property
    def layers(self) -> list[nn.Module]:
        return self.whole.model.layers[self.held.layers.start : self.held.layers.stop]

    def make_cache(self) -> list[Any]:
        return make_prompt_cache(self.whole)[self.held.layers.start : self.held.layers.stop]


class _Incoming:
    hidden: mx.array | None = None


class _Outgoing(Exception):
    """Carries the hidden states out of the model's loop over its layers."""


class _Gap(nn.Module):
    """An absent layer. One before the part gives the part's input, and one after it takes the result."""

    def __init__(self, layer: nn.Module, incoming: _Incoming | None) -> None:
        super().__init__()
        # The model may ask a layer for a plain setting, such as whether it has a window.
        self.__dict__.update(vars(layer))
        self._incoming = incoming

    def __call__(self, hidden: mx.array, *_: Any, **__: Any) -> mx.array | None:
        if self._incoming is None:
            raise _Outgoing(hidden)
        return self._incoming.hidden


class _NoEmbedding(nn.Module):
    def __call__(self, ids: mx.array) -> mx.array:
        return mx.zeros((*ids.shape, 1))


def lazy_part(checkpoint: Checkpoint, layers: range | None = None) -> "Part":
    """A part's folder, or some layers of a part or of a whole folder. No weight is read yet."""
    config, stored = folder_config(checkpoint), read_part_file(checkpoint)
    depth = depth_of(config)
    present = LayerRange(range(stored.start, stored.stop) if stored else range(depth), depth)
    held = present if layers is None else LayerRange(layers, depth)
    if held.layers.start < present.layers.start or held.layers.stop > present.layers.stop:
        raise InputError(f"{checkpoint.source.id} holds only {present}. Open the whole model for {held}.")
    tied = is_tied(checkpoint.tensors)

    # The whole model is assembled, with arrays that are never evaluated in the place of what is left out.
    weights = {name: mx.zeros(t.shape, mlx_dtype(t.dtype)) for name, t in checkpoint.tensors.items()}
    if stored:
        if surplus := next((name for name in weights if not present.holds(name, tied)), None):
            raise InputError(
                f"{PART_FILE} says {present}, and the part holds {surplus}. Copy the part again."
            )
        unread = tree_flatten(family_for(config).build(config).parameters())
        weights = {name: array for name, array in unread if not present.holds(name, tied)} | weights
    may_be_tied = tied or bool(config.get("tie_word_embeddings"))
    needed = {name: file for name, file in checkpoint.shard_of.items() if held.holds(name, may_be_tied)}
    read = lazy_weights(replace(checkpoint, shard_of=needed))
    return Part(assemble(config, weights | {name: read[name] for name in needed}), held)


class Part(nn.Module):
    """The first part takes ids and the last gives logits. Between parts go hidden states."""

    def __init__(self, whole: nn.Module, held: LayerRange) -> None:
        super().__init__()
        self.held, self.span, self.depth = held, held.layers, held.depth
        self.args, self.model_type = whole.args, whole.model_type
        tied = "lm_head" not in whole
        for parent, prefix in ((whole, ""), (whole.model, "model.")):
            for name in parent.keys() - {"model", "layers"}:
                if isinstance(parent[name], nn.Module) and not held.holds(f"{prefix}{name}.", tied):
                    del parent[name]
        self.own = _OwnLayers(whole, held) if isinstance(whole, CausalLM) else StockLayers(whole, held)
        self.eval()

    def __call__(self, inputs: mx.array, cache: list[Any] | None = None, **images: Any) -> mx.array:
        """Ids are `[batch, tokens]`, states `[batch, tokens, hidden]`, logits `[batch, tokens, vocabulary]`.

        When a cached sequence passes LongRoPE's limit, the states are those of the whole sequence.
        """
        if self.held.is_first and inputs.ndim != 2:
            raise InputError("The first part takes ids. Give it an array [batch, tokens].")
        if not self.held.is_first and (images or inputs.shape[2:] != (self.args.hidden_size,)):
            raise InputError(
                f"The part with {self.held} takes only hidden states "
                f"[batch, tokens, {self.args.hidden_size}]. Give it the result of the part before it."
            )
        return self.own(inputs, cache, **images)

    @property
    def layers(self) -> list[nn.Module]:
        return self.own.layers

    def make_cache(self) -> list[Any]:
        """One entry for each of this part's layers."""
        return self.own.make_cache()


class _OwnLayers(nn.Module):
    def __init__(self, whole: CausalLM, held: LayerRange) -> None:
        super().__init__()
        whole.model.layers = whole.model.layers[held.layers.start : held.layers.stop]
        self.whole, self.held = whole, held

    def __call__(self, inputs: mx.array, cache: list[Any] | None, **images: Any) -> mx.array:
        decoder, tokens = self.whole.model, inputs.shape[1]
        if self.held.is_first:
            embeddings = self.whole.embed(inputs, **images) if images else decoder.embed_tokens(inputs)
            inputs = decoder.tokens_to_run(embeddings, cache)
        elif cache and decoder.crosses_limit(tokens, cache):
            cached = cache[0].offset if isinstance(cache[0].offset, int) else cache[0].size()
            tokens -= cached
            for layer_cache in cache:
                layer_cache.trim(cached)
        hidden = decoder.run_layers(inputs, cache)
        return self.whole.head(decoder.norm(hidden[:, -tokens:])) if self.held.is_last else hidden

    @property
    def layers(self) -> list[nn.Module]:
        return self.whole.layers

    def make_cache(self) -> list[Any]:
        return self.whole.make_cache()
