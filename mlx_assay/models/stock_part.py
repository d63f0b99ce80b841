"""Some layers of an mlx-lm model, run by its own forward code so that masks and scales stay its own."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from mlx_assay.models.layer_range import LayerRange


class StockLayers(nn.Module):
    def __init__(self, whole: nn.Module, held: LayerRange) -> None:
        super().__init__()
        self.whole, self.held = whole, held
        self._kinds = [type(cache) for cache in make_prompt_cache(whole)]
        self._incoming = _Incoming()
        for index, layer in enumerate(whole.model.layers):
            if index not in held.layers:
                whole.model.layers[index] = _Gap(layer, self._incoming if index < held.layers.start else None)
        if "embed_tokens" not in whole.model:
            whole.model.embed_tokens = _NoEmbedding()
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
