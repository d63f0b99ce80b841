"""Merge an adapter a second time, from its files, with the code of the library that saved it."""

import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import torch

from mlx_assay.checkpoint import Checkpoint, LazyTensor
from mlx_assay.checkpoint.arrays import to_mlx
from mlx_assay.checkpoint.lora import ADAPTER_CONFIG, Adapter, with_adapter
from mlx_assay.checkpoint.lora.files import MLX_WEIGHTS, has_older_experts, peft_weights
from mlx_assay.checkpoint.text import read_json, write_json
from mlx_assay.errors import InputError
from mlx_assay.log import logger
from mlx_assay.models.layouts import lenient_sanitize
from mlx_assay.models.mapping import MappedTensor, map_tensors
from mlx_assay.models.registry import family_for
from mlx_assay.models.repairs import repaired
from mlx_assay.reference.model import Reference, open_reference
from mlx_assay.reference.second_opinion import Opinion, first_line, unexplained_error
from mlx_assay.transforms.transform import moved
from mlx_assay.upstream.peft import take_out_start

_CPU = torch.device("cpu")
# PEFT decomposes in float32, and close singular values magnify its rounding. Of a weight's largest value.
_DECOMPOSITION_NOISE = 1e-3


def merge_opinions(
    base: Checkpoint, adapter: Adapter, merged: Checkpoint, *, trust_remote_code: bool
) -> Iterator[Opinion]:
    """`merged` is our merge of `adapter` into `base`, in float32."""
    if adapter.layout == "peft":
        return _by_peft(base, adapter, merged, trust_remote_code)
    return _by_mlx_lm(base, adapter, merged)


def link_for_peft(adapter: Adapter, folder: Path) -> None:
    """Put a PEFT adapter's files where PEFT can safely load them."""
    # Given a `megatron_config`, PEFT imports whichever module the config names.
    config = read_json(adapter.source.path(ADAPTER_CONFIG)) | {"megatron_config": None}
    # The base weights are not there yet for an initialization to change.
    if adapter.start:
        config["init_lora_weights"] = True
    if has_older_experts(config):
        raise InputError("An earlier PEFT saved it, and stored the experts in another way.")
    write_json(folder / ADAPTER_CONFIG, config)
    weights = peft_weights(adapter.source)
    (folder / weights).symlink_to(adapter.source.path(weights))


def load_peft(reference: Reference, folder: Path | str) -> None:
    """Let PEFT wrap the model's layers, whose weights still load a block at a time."""
    import peft

    with warnings.catch_warnings(action="ignore"):
        adapted = peft.PeftModel.from_pretrained(reference.model, folder, low_cpu_mem_usage=True)
    # This raises if PEFT left one of its own tensors unfilled.
    adapted.to(reference.device, torch.float32).eval()


def _by_peft(base: Checkpoint, adapter: Adapter, merged: Checkpoint, trusted: bool) -> Iterator[Opinion]:
    """Every parameter is compared, so an update in the wrong place shows too."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    # The model must have the shapes that it had in training, with any added tokens.
    resized = with_adapter(base, adapter.whole_tensors(), np.dtype("float32"))
    theirs, ours = (
        open_reference(checkpoint, trust_remote_code=trusted, device=_CPU) for checkpoint in (resized, merged)
    )
    before = {name: theirs.parameter(name) for name in theirs.parameter_names}
    with tempfile.TemporaryDirectory(prefix="mlx-assay-adapter-") as scratch:
        try:
            link_for_peft(adapter, Path(scratch))
            load_peft(theirs, scratch)
        except (InputError, ValueError, TypeError, RuntimeError) as failure:
            logger.debug("The traceback:", exc_info=True)
            yield Opinion("the adapter", "", shared=f"PEFT cannot load it ({first_line(failure)}).")
            return
    # Whole tensors that PEFT read from the adapter. Loading their block would overwrite them.
    whole = {name: now.data for name, was in before.items() if (now := theirs.parameter(name)) is not was}
    layers = []
    for path, module in theirs.model.named_modules():
        if isinstance(module, ModulesToSaveWrapper):
            whole |= module.modules_to_save["default"].state_dict(prefix=f"{path}.")
        elif isinstance(module, BaseTunerLayer):
            layers.append((re.sub(r"\.(base_layer|token_adapter)", "", path) + ".", module))

    for names, other_names in zip(theirs.each_part(), ours.each_part(), strict=True):
        assert names == other_names, "a merge changes no name"
        present = [(prefix, layer) for prefix, layer in layers if any(n.startswith(prefix) for n in names)]
        started = set()
        for prefix, layer in present:
            # A merge writes in place. PEFT's forward leaves a tied embedding and head to their own updates.
            for name in (name for name in names if name.startswith(prefix)):
                theirs.parameter(name).data = theirs.parameter(name).data.clone()
            if adapter.start and getattr(layer, "lora_A", None):
                with torch.no_grad():
                    take_out_start(layer, adapter.start)
                started.add(f"{prefix}weight")
        for name in whole.keys() & set(names):
            theirs.parameter(name).data = whole[name]
        for _, layer in present:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                layer.merge(safe_merge=True)
        for name in names:
            found = LazyTensor.of(ours.parameter(name).detach().float().numpy())
            error = unexplained_error(found, theirs.parameter(name).float())
            yield Opinion(name, "PEFT", 0.0 if name in started and error <= _DECOMPOSITION_NOISE else error)


def _mapped(checkpoint: Checkpoint, *, repairs: bool) -> tuple[nn.Module, dict[str, MappedTensor]]:
    config = family_for(checkpoint.config).translate_config(checkpoint)
    mended = repaired(config, checkpoint.tensors, takes=lambda _: repairs)
    model = family_for(mended.config).build(mended.config)
    sanitize = lenient_sanitize(model, checkpoint.config)
    return model, map_tensors(checkpoint.tensors, model, sanitize=lambda w: sanitize(moved(w, mended.moves)))


def _floats(tensor: LazyTensor) -> mx.array:
    return to_mlx(tensor.read()).astype(mx.float32)


def _by_mlx_lm(base: Checkpoint, adapter: Adapter, merged: Checkpoint) -> Iterator[Opinion]:
    """Every tensor that the adapter's file names is compared, and every other one that we changed."""
    stored: dict[str, dict[str, mx.array]] = defaultdict(dict)
    for name, value in mx.load(str(adapter.source.path(MLX_WEIGHTS)), format="safetensors").items():
        module, _, key = name.rpartition(".")
        target, key = (f"{module}.weight", key) if key in ("lora_a", "lora_b", "m") else (name, "whole")
        stored[target][key] = value
    # It was trained on a folder with repairs, or on one without.
    for repairs in (True, False):
        (model, before), (_, after) = (_mapped(each, repairs=repairs) for each in (base, merged))
        if not (unknown := stored.keys() - before.keys()):
            break
    else:
        yield Opinion("the adapter", "", shared=f"mlx-lm's model has no {min(unknown)}.")
        return
    modules, config = dict(model.named_modules()), read_json(adapter.source.path(ADAPTER_CONFIG))
    for name, ours in after.items():
        is_changed = any(merged.tensors[source] is not base.tensors.get(source) for source in ours.sources)
        if name not in stored and not (is_changed and name in before):
            continue
        parts = {key: value.astype(mx.float32) for key, value in stored.pop(name, {}).items()}
        value = parts.pop("whole") if "whole" in parts else _floats(before[name])
        if parts:
            is_embedding = isinstance(modules.get(name.removesuffix(".weight")), nn.Embedding)
            value = _fused(value, parts, config["lora_parameters"]["scale"], is_embedding=is_embedding)
        yield Opinion(name, "mlx-lm", unexplained_error(ours, torch.from_numpy(np.asarray(value))))


def _fused(weight: mx.array, parts: dict[str, mx.array], scale: float, *, is_embedding: bool) -> mx.array:
    from mlx_lm.models.switch_layers import SwitchLinear
    from mlx_lm.tuner import dora, lora

    if weight.ndim == 3:
        layer, kind = SwitchLinear(1, 1, 1, bias=False), lora.LoRASwitchLinear
    elif is_embedding:
        layer, kind = nn.Embedding(1, 1), dora.DoRAEmbedding if "m" in parts else lora.LoRAEmbedding
    else:
        layer, kind = nn.Linear(1, 1, bias=False), dora.DoRALinear if "m" in parts else lora.LoRALinear
    layer.weight = weight
    adapted = kind.from_base(layer, scale=scale)
    adapted.update(parts)
    return adapted.fuse().weight
