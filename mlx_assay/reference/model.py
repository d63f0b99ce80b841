"""A checkpoint's PyTorch model in float32, built without weights and then loaded a block at a time."""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import init_empty_weights

from mlx_assay.checkpoint import Checkpoint, LazyTensor
from mlx_assay.checkpoint.tensor import BFLOAT16
from mlx_assay.devices.torch_gpu import trusted_device
from mlx_assay.errors import InputError
from mlx_assay.models.family import Role, role_by_name
from mlx_assay.models.registry import family_for
from mlx_assay.reference.definition import (
    as_pytorch_types_it,
    own_definition,
    pytorch_model,
    require_packages,
)
from mlx_assay.reference.from_mlx import torch_tensors
from mlx_assay.reference.turns import Turns
from mlx_assay.upstream.transformers.loading import Conversions, saved_shapes

T = TypeVar("T")

# Outside the blocks, only an embedding or a head of this many weights is worth loading on demand.
_LARGE = 1 << 22
_READ_ELEMENTS = 1 << 22
_BESIDE_DECODER = ("tower", "projector")


def build_skeleton(
    checkpoint: Checkpoint, build: Callable[[Checkpoint], Any] | None, trust_remote_code: bool
) -> torch.nn.Module:
    """Parameters are on the meta device. Buffers, such as RoPE's frequencies, are real."""
    with init_empty_weights(include_buffers=False):
        model = build(checkpoint) if build else pytorch_model(checkpoint, trust_remote_code)
    return model.float().eval()


class Reference:
    """A PyTorch model that holds one block's weights at a time.

    Call `model` or any of its blocks as usual. A block loads when it is called, and replaces the last one.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        tensors: Mapping[str, LazyTensor],
        role: Callable[[str], Role],
        device: torch.device | None = None,
    ) -> None:
        self.model = model
        self.device = device or trusted_device(max(map(torch.numel, model.parameters()), default=0))
        self._tensors = tensors
        # Looked up now, since a caller may wrap a module, as PEFT does.
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._conversions = Conversions(model, tensors)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        if missing := [name for name in parameters if name not in self._conversions]:
            raise InputError(f"PyTorch's model needs {missing[0]}, which the source lacks. Check the source.")

        stacks = dict(_stacks(model))
        decoder = max(
            stacks, key=lambda path: (role(path) not in _BESIDE_DECODER, len(stacks[path])), default=""
        )
        self.block_names: list[str] = stacks.get(decoder, [])
        """The decoder's blocks, in order."""
        self.tower_names = [name for path in stacks if path != decoder for name in stacks[path]]
        self.blocks = [model.get_submodule(name) for name in self.block_names]
        inside = tuple(f"{name}." for name in (*self.tower_names, *self.block_names))
        large = {
            path: type(module)
            for path, module in model.named_modules()
            if isinstance(module, torch.nn.Embedding | torch.nn.Linear)
            and module.weight.numel() >= _LARGE
            and not path.startswith(inside)
            and not re.search(r"pos|wpe|out_proj", path)  # Their weights are often read without a call.
        }
        heads = [path for path in large if issubclass(large[path], torch.nn.Linear)]
        heads = [path for path in heads if role(path) not in _BESIDE_DECODER]
        order = [*(path for path in large if path not in heads), *self.tower_names, *self.block_names, *heads]

        self._shapes = {name: value.shape for name, value in parameters.items()}
        self._owned = {part: [name for name in parameters if name.startswith(f"{part}.")] for part in order}
        self._turns = Turns(order, lambda part: self._load(self._owned[part]), self._free)
        self._parts = {model.get_submodule(part): part for part in order}
        self._bypassed: set[torch.nn.Module] = set()
        for module, part in self._parts.items():
            self._free(part)
            module.register_forward_pre_hook(self._before_call)
        streamed = {name for names in self._owned.values() for name in names}
        stored_buffers = [name for name, _ in model.named_buffers() if name in self._conversions]
        self._kept = [name for name in parameters if name not in streamed]
        self._load([*self._kept, *stored_buffers])
        model.to(self.device)

    @property
    def parameter_names(self) -> list[str]:
        return list(self._shapes)

    def parameter(self, name: str) -> torch.nn.Parameter:
        """By the name that it had before anything wrapped its module. It is NaN unless its part is loaded."""
        path, _, attribute = name.rpartition(".")
        return getattr(self._modules[path], attribute)

    def each_part(self) -> Iterator[list[str]]:
        """Load the parts in turn, and give the names of the parameters that each brings."""
        yield self._kept
        for module, part in self._parts.items():
            with self.loaded(module):
                yield self._owned[part]

    @contextmanager
    def loaded(self, module: torch.nn.Module) -> Iterator[None]:
        """Hold the weights of a block, the embedding or the head, to read or change them."""
        if module in self._parts:
            self._turns.need(self._parts[module])
        try:
            yield
        finally:
            self._turns.release()

    @contextmanager
    def without_blocks(self, stand_in: Callable[[torch.nn.Module], Any]) -> Iterator[None]:
        """No block of the decoder loads or runs: a call of one returns `stand_in(block)`."""
        self._bypassed = set(self.blocks)
        for block in self.blocks:
            block.forward = lambda *_, block=block, **__: stand_in(block)
        try:
            yield
        finally:
            for block in self.blocks:
                del block.forward
            self._bypassed = set()

    def run(
        self, passes: Sequence[Callable[[], T]], advance: Callable[[float], None] | None = None
    ) -> list[T]:
        """Call each function, without gradients, so that all their forward passes share each load."""
        with torch.no_grad():
            return self._turns.run(passes, advance)

    def _before_call(self, module: torch.nn.Module, _: Any) -> None:
        if module not in self._bypassed:
            self._turns.need(self._parts[module])

    def _load(self, names: list[str]) -> None:
        for name, value in self._conversions.make(names, self._read).items():
            if value.shape != self._shapes.get(name, value.shape):
                raise InputError(
                    f"The source's {name} has the shape {list(value.shape)}, and its config.json "
                    f"implies {list(self._shapes[name])}. Check the source."
                )
            self._assign(name, value)

    def _free(self, part: str) -> None:
        # Unlike a meta tensor, this tells the model its real device. A stray use of it gives NaN.
        nothing = torch.full((), math.nan, device=self.device)
        for name in self._owned[part]:
            self._assign(name, nothing.expand(self._shapes[name]))

    def _assign(self, name: str, value: torch.Tensor) -> None:
        path, _, attribute = name.rpartition(".")
        if name in self._shapes:
            value = torch.nn.Parameter(value, requires_grad=False)
        setattr(self._modules[path], attribute, value)

    def _read(self, name: str) -> torch.Tensor:
        """In pieces, so that the file's mapped pages and the float32 copy are never both whole."""
        tensor = self._tensors[name]
        if not tensor.is_float:
            return torch.from_numpy(tensor.read().copy()).to(self.device)
        result = torch.empty(tensor.size, dtype=torch.float32, device=self.device)
        for start in range(0, tensor.size, _READ_ELEMENTS):
            stop = min(start + _READ_ELEMENTS, tensor.size)
            result[start:stop] = _view(tensor.read_flat(start, stop))
        return result.view(tensor.shape)


def _view(array: np.ndarray) -> torch.Tensor:
    with warnings.catch_warnings(action="ignore"):  # The array is read-only, and we only read it.
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array if array.dtype == np.float16 else array.astype(np.float32, copy=False))


def _stacks(module: torch.nn.Module, path: str = "") -> Iterator[tuple[str, list[str]]]:
    """The outermost lists of blocks, each with the paths of its blocks."""
    for name, child in module.named_children():
        if isinstance(child, torch.nn.ModuleList) and all(
            next(block.children(), None) is not None and not isinstance(block, torch.nn.ModuleList)
            for block in child
        ):
            yield path + name, [f"{path}{name}.{index}" for index in range(len(child))]
        else:
            yield from _stacks(child, f"{path}{name}.")


def open_reference(
    checkpoint: Checkpoint, *, trust_remote_code: bool = False, device: torch.device | None = None
) -> Reference:
    """The model of a checkpoint whose tensors are floats, under PyTorch's names or MLX's."""
    checkpoint = as_pytorch_types_it(checkpoint)
    require_packages(checkpoint.config)
    try:
        family = family_for(checkpoint.config)
        build, role = None if own_definition(checkpoint) else family.reference, family.role
    except InputError:  # PyTorch can run a model that MLX does not define.
        build, role = None, role_by_name
    model = build_skeleton(checkpoint, build, trust_remote_code)
    tensors = torch_tensors(checkpoint, saved_shapes(model)) if checkpoint.is_mlx else checkpoint.tensors
    return Reference(model, tensors, role, device)
