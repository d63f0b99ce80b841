"""Run probes through the PyTorch reference, or take its results from the cache."""

import inspect
import traceback
from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from importlib.metadata import version
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from mlx_assay import __version__
from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.text import json_sha256
from mlx_assay.devices.torch_gpu import CPU, offered_gpu, trusted_device
from mlx_assay.errors import InputError
from mlx_assay.log import progress
from mlx_assay.reference.cache import FROM_GPU, Arrays, ReferenceCache
from mlx_assay.reference.model import Reference, open_reference
from mlx_assay.tasks.probes import Probe

FORMAT = 2


class Recording(NamedTuple):
    """What to store of one pass. The model's outputs are stored under their own names, such as `logits`."""

    probe: Probe
    blocks: bool = False
    """Also store each block's input and output, as `layer.0.in` or `tower.3.out`."""
    inside: str = ""
    """Also store those of each module in this block, as `inside.mlp.in`."""
    greedy: int = 0
    """Generate this many tokens greedily, and store only them, as `ids`."""


class Expected:
    """The reference's results for one source. PyTorch runs only for those that the cache lacks."""

    def __init__(self, source: Checkpoint, cache: ReferenceCache, trust_remote_code: bool) -> None:
        self._source, self._cache, self._trusted = source, cache, trust_remote_code
        self._key = [FORMAT, __version__, version("torch"), version("transformers"), source.fingerprint()]
        self._key.append(source.config)
        self._prefix = "" if trusted_device(0) == CPU else FROM_GPU
        if offered_gpu() and not self._prefix:
            cache.disown(FROM_GPU)

    def get(self, requests: Sequence[Recording]) -> list[Arrays]:
        keys = [json_sha256([*self._key, request.probe.digest(), *request[1:]])[:32] for request in requests]
        keys = [self._prefix + key for key in keys]
        missing = {
            key: wanted for key, wanted in zip(keys, requests, strict=True) if not self._cache.get(key)
        }
        if missing:
            self._record(missing)
        return [arrays for key in keys if (arrays := self._cache.get(key))]

    def _record(self, requests: dict[str, Recording]) -> None:
        drafts = {key: self._cache.draft() for key in requests}
        try:
            wanted = [(requests[key], draft) for key, draft in drafts.items()]
            record(self._source, wanted, trust_remote_code=self._trusted)
        except (InputError, OSError):
            raise
        except Exception as error:
            if not _came_from_transformers(error):
                raise
            cause = f"{type(error).__name__}: {str(error).strip()[:300]}"
            raise InputError(
                f"PyTorch cannot run the source ({cause}). Check that transformers opens it."
            ) from error
        for key, draft in drafts.items():
            self._cache.store(key, draft)


def _came_from_transformers(error: Exception) -> bool:
    """Whether transformers, or a checkpoint's own code, raised it below the last frame of ours."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    below = takewhile(lambda module: not module.startswith("mlx_assay."), reversed(modules))
    return any(module.partition(".")[0] in ("transformers", "transformers_modules") for module in below)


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
