"""Map a checkpoint's tensors to a transformers model's parameters, a few at a time.

`from_pretrained` loads every weight at once. To hold one block, we call the internal functions with which
it renames, fuses and ties tensors.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from mlx_assay.upstream.transformers.source import core_name


def saved_shapes(model: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    """The tensors that `save_pretrained` would write, tied ones too."""
    state = {name: value.to("meta") for name, value in model.state_dict().items()}
    state = revert_weight_conversion(model, state) if isinstance(model, PreTrainedModel) else state
    return {name: tuple(value.shape) for name, value in state.items()}


class Conversions:
    def __init__(
        self, model: torch.nn.Module, names: Iterable[str], transforms: list[Any] | None = None
    ) -> None:
        self._model = model
        if transforms is None:
            transforms = get_model_conversion_mapping(model) if isinstance(model, PreTrainedModel) else []
        renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        self._converters = {pattern: entry for entry in converters for pattern in entry.source_patterns}
        prefix, state = getattr(model, "base_model_prefix", None), model.state_dict()

        # A converter with several outputs is filed under its first.
        self._inputs: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self._made_with: dict[str, str] = {}
        by_core = defaultdict(list)
        for name in state:
            by_core[core_name(name)].append(name)
        strays = []
        for name in sorted(names, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, prefix, state)
            if target not in state and name in state:
                target, pattern = name, None
            if target in state:
                self._file(name, target, pattern)
            elif len(places := by_core[core_name(target)]) == 1:
                strays.append((name, places[0], pattern))
        taken = set(self._inputs)
        for name, target, pattern in strays:
            if target not in taken:
                self._file(name, target, pattern)
        self._made_with |= {target: target for target in self._inputs}

        # Either of a tied pair may be the one on disk. If both are, transformers keeps them apart.
        tied = getattr(model, "all_tied_weights_keys", None) or {}
        pairs = [*tied.items(), *((second, first) for first, second in tied.items())]
        self._tied_to = {a: b for a, b in pairs if a not in self._made_with and b in self._made_with}

    def _file(self, name: str, target: str, pattern: str | None) -> None:
        self._inputs[target].append((name, pattern))
        outputs = self._converters[pattern].target_patterns if pattern else []
        for output in outputs[1:]:
            self._made_with[target.replace(outputs[0], output)] = target

    def __contains__(self, parameter: str) -> bool:
        return parameter in self._made_with or parameter in self._tied_to

    def make(self, parameters: Iterable[str], read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        """These parameters, from the tensors that `read` gives by their names in the checkpoint."""
        stored_as = {name: self._tied_to.get(name, name) for name in parameters}
        made: dict[str, torch.Tensor] = {}
        for target in dict.fromkeys(self._made_with[name] for name in stored_as.values()):
            made |= self._convert(target, read)
        return {name: made[stored] for name, stored in stored_as.items()}

    def _convert(self, target: str, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        name, pattern = self._inputs[target][0]
        if pattern is None:
            return {target: read(name)}
        converter = deepcopy(self._converters[pattern])
        for name, pattern in self._inputs[target]:
            converter.add_tensor(target, name, pattern, partial(read, name))
        made = converter.convert(target, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}
