"""Run the PyTorch reference, and store what each request asks for."""

import inspect
from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.log import progress
from mlx_assay.reference.cache import Arrays
from mlx_assay.reference.model import Reference, open_reference
from mlx_assay.tasks.probes import Recording

# Each pass is a greenlet, and so has its own value.
_CURRENT: ContextVar[tuple[Recording, Arrays]] = ContextVar("current")


def record(
    source: Checkpoint, wanted: Sequence[tuple[Recording, Arrays]], *, trust_remote_code: bool
) -> None:
    reference = open_reference(source, trust_remote_code=trust_remote_code)
    insides = {request.inside for request, _ in wanted}
    for stack, names in (("layer", reference.block_names), ("tower", reference.tower_names)):
        for index, name in enumerate(names):
            block, label = reference.model.get_submodule(name), f"{stack}.{index}"
            for path, module in block.named_modules() if label in insides else [("", block)]:
                module.register_forward_hook(partial(_store, label, path), with_kwargs=True)
    sweeps = max(1, *(request.greedy for request, _ in wanted))
    with progress("Running the PyTorch reference", sweeps) as advance:
        reference.run([partial(_run, reference, *pair) for pair in wanted], advance)


def _run(reference: Reference, request: Recording, arrays: Arrays) -> None:
    _CURRENT.set((request, arrays))
    inputs = {
        name: torch.tensor(value, device=reference.device) for name, value in request.probe.inputs.items()
    }
    if not request.greedy:
        for name, value in _outputs(reference.model, inputs, request.probe.keep).items():
            arrays[name] = value.cpu().numpy()
        return
    ids = inputs["input_ids"]
    for _ in range(request.greedy):
        token = _outputs(reference.model, {"input_ids": ids}, 1)["logits"].argmax()
        ids = torch.cat([ids, token.view(1, 1)], dim=1)
    arrays["ids"] = ids[0, -request.greedy :].cpu().numpy()


def _outputs(model: torch.nn.Module, inputs: dict[str, Any], keep: int) -> dict[str, torch.Tensor]:
    accepted = inspect.signature(model.forward).parameters
    options = {"use_cache": False, "logits_to_keep": keep}
    result = model(**inputs, **{name: value for name, value in options.items() if name in accepted})
    if getattr(result, "logits", None) is not None:
        return {"logits": result.logits[0, -keep:]}
    return {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}


def _store(
    label: str, path: str, _: torch.nn.Module, args: tuple, kwargs: dict[str, Any], output: Any
) -> None:
    request, arrays = _CURRENT.get()
    if not (request.inside == label if path else request.blocks):
        return
    name = f"inside.{path}" if path else label
    outputs = output if isinstance(output, tuple | list) else [output]
    for side, values in (("in", [*args, *kwargs.values()]), ("out", outputs)):
        if (first := next((v for v in values if isinstance(v, torch.Tensor)), None)) is not None:
            arrays[f"{name}.{side}"] = first.cpu().numpy()
