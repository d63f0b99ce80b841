"""An adapter as PEFT stores it."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save
from transformers.pytorch_utils import Conv1D

from mlx_assay.adapters.mlx_layout import MERGE_INSTEAD
from mlx_assay.checkpoint.lora import ADAPTER_CONFIG, Adapter
from mlx_assay.checkpoint.lora.files import PEFT_PREFIX, PEFT_WEIGHTS, Update, is_token_embedding
from mlx_assay.checkpoint.lora.places import HEAD, Places
from mlx_assay.checkpoint.text import write_json
from mlx_assay.errors import InputError


def write_peft(adapter: Adapter, model: torch.nn.Module, base: str, folder: Path) -> None:
    """Write an mlx-lm adapter under the module names of `model`, whose weights are not read."""
    if adapter.replacements:
        name = next(iter(adapter.replacements))
        raise InputError(f"The adapter replaces {name} whole, so it is not LoRA. {MERGE_INSTEAD}")
    updates = _by_torch_module(adapter, model)
    tensors: dict[str, np.ndarray] = {}
    for path, update in updates.items():
        left, right = update.left.read(), update.right.read()
        if not isinstance(model.get_submodule(path), torch.nn.Embedding):
            parts = {"lora_A.weight": right, "lora_B.weight": left}
        elif update.magnitude:
            raise InputError(f"PEFT defines DoRA on the embedding {path} otherwise. {MERGE_INSTEAD}")
        else:
            parts = {"lora_embedding_A": left.T, "lora_embedding_B": right.T}
        if update.magnitude:
            parts["lora_magnitude_vector"] = update.magnitude.read()
        tensors |= {
            f"{PEFT_PREFIX}{path}.{part}": np.ascontiguousarray(value) for part, value in parts.items()
        }
    (folder / PEFT_WEIGHTS).write_bytes(save(tensors, {"format": "pt"}))

    [((rank, scale), _)] = Counter((update.rank, update.scale) for update in updates.values()).most_common(1)
    others = {re.escape(path): update for path, update in updates.items() if update.rank != rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": scale * rank,
        "rank_pattern": {pattern: update.rank for pattern, update in others.items()},
        "alpha_pattern": {pattern: update.scale * update.rank for pattern, update in others.items()},
        "target_modules": sorted(updates),
        "use_dora": any(update.magnitude for update in updates.values()),
        "fan_in_fan_out": any(isinstance(model.get_submodule(path), Conv1D) for path in updates),
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, config)


def _by_torch_module(adapter: Adapter, model: torch.nn.Module) -> dict[str, Update]:
    places = Places(
        {
            f"{path}.weight": tuple(module.weight.shape)[:: -1 if isinstance(module, Conv1D) else 1]
            for path, module in model.named_modules()
            if isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D)
        }
    )
    is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    updates = {}
    for module, update in adapter.updates.items():
        name = f"{module}.weight"
        if not places.get(name) and re.search(r"\.(experts\.\d+\.\w+|gate|router(\.layer)?)$", module):
            raise InputError(f"transformers has no layer for the adapter's {module}. {MERGE_INSTEAD}")
        # mlx-lm's update of a tied embedding reaches the head too.
        for target in (name, HEAD) if is_tied and is_token_embedding(module) else (name,):
            updates[places.require(target, update.shape).tensor.removesuffix(".weight")] = update
    return updates
