"""An adapter as mlx-lm stores it, and on a running model."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Config
from mlx_assay.checkpoint.lora import Adapter, open_adapter
from mlx_assay.checkpoint.lora.files import Update, is_embedding, is_token_embedding
from mlx_assay.checkpoint.lora.places import HEAD, Place, Places, common_name
from mlx_assay.checkpoint.source import Source
from mlx_assay.errors import InputError
from mlx_assay.models.cpu_layers import expanded_weight
from mlx_assay.models.family import Role, role_by_name
from mlx_assay.models.registry import family_for
from mlx_assay.models.repairs import moves_in
from mlx_assay.transforms.adapters import moved_adapter, rebased_adapter, way_into
from mlx_assay.transforms.basis import Basis, basis_id, basis_of

MERGE_INSTEAD = "Use `mlx-assay adapter merge` instead."
# How far a row of a base tensor may lie from PEFT's copy of it, relative to its length: a change of dtype,
# or 2-bit rounding. A row that was drawn anew for an added token lies further.
_FLOAT_TOLERANCE, _QUANTIZED_TOLERANCE = 0.01, 0.7


class MlxAdapter(NamedTuple):
    config: Config
    weights: dict[str, np.ndarray]


def apply_adapter(model: nn.Module, adapter: str | Path, basis: Basis | None = None) -> None:
    """Put a PEFT or mlx-lm adapter on a loaded model, in place. The base weights stay as they are.

    `basis` is that of the model's folder. A model from `load_model` knows its own.
    """
    from mlx_lm.tuner.utils import linear_to_lora_layers

    modules = dict(model.named_modules())

    def base_weight(name: str) -> np.ndarray:
        module = modules[name.removesuffix(".weight")]
        return np.array(expanded_weight(module) if "scales" in module else module.weight.astype(mx.float32))

    quantized = any("scales" in module for module in modules.values())
    # A model that another library loaded does not say which folder it is from.
    folder = getattr(model, "folder_config", {})
    role = family_for(folder).role if folder else role_by_name
    fitted = moved_adapter(open_adapter(adapter), moves_in(folder))
    if basis is None:
        basis = getattr(model, "read_basis", tuple)()
    fitted = rebased_adapter(fitted, way_into(fitted, basis))
    config, weights = in_mlx_layout(fitted, model, role, base_weight, quantized=quantized)
    is_dora = config["fine_tune_type"] == "dora"
    linear_to_lora_layers(model, config["num_layers"], config["lora_parameters"], use_dora=is_dora)
    model.load_weights([(name, mx.array(weight)) for name, weight in weights.items()], strict=False)
    model.eval()


def in_mlx_layout(
    adapter: Adapter,
    model: nn.Module,
    role: Callable[[str], Role],
    base_weight: Callable[[str], np.ndarray],
    *,
    quantized: bool,
) -> MlxAdapter:
    """mlx-lm has one rank and one scale, so smaller ranks are padded with zeros and scales are folded in."""
    _require_low_rank(adapter)
    shapes = _weight_shapes(model)
    places = Places(shapes)
    for name, copy in adapter.base_copies.items():
        place = places.get(name)
        tolerance = _QUANTIZED_TOLERANCE if quantized else _FLOAT_TOLERANCE
        if place and (
            place.shape != copy.shape or _distance(base_weight(place.tensor), copy.read()) > tolerance
        ):
            raise InputError(f"The adapter was trained on another {name} than the model's. {MERGE_INSTEAD}")

    patches: dict[str, dict[Place, Update]] = defaultdict(dict)
    for module, update in _for_tied_head(adapter, is_tied=places.get(HEAD) is None).items():
        place = places.require(f"{module}.weight", update.shape)
        patches[place.tensor][place] = update
    updates = list(adapter.updates.values())
    if not updates:
        raise InputError(f"{adapter.source.id} holds no LoRA weights. Save the adapter again.")
    rank, scale = max(update.rank for update in updates), max(update.scale for update in updates) or 1.0
    weights: dict[str, np.ndarray] = {}
    for name, held in patches.items():
        module = name.removesuffix(".weight")
        weights |= _parameters(module, shapes[name], held, rank, scale)
    modules = [name.removesuffix(".weight") for name in patches]
    kind = "dora" if any(update.magnitude for update in updates) else "lora"
    return MlxAdapter(mlx_config(model, role, modules, rank, scale) | {"fine_tune_type": kind}, weights)


def _require_low_rank(adapter: Adapter) -> None:
    if adapter.start:
        raise InputError(
            f"init_lora_weights={adapter.start} takes a part out of the base weights, which is slow to find. "
            "Make it plain LoRA once, with `mlx-assay adapter convert` and its float model, and use that."
        )
    beyond = [
        *("has trainable tokens" for _ in adapter.token_rows),
        *(f"replaces {name} whole" for name in adapter.replacements),
        *(
            f"{'adds to' if edit.operation is np.add else 'scales'} {name}"
            for name, edit in adapter.edits.items()
        ),
        *(
            f"has DoRA on the columns of {name}"
            for name, update in adapter.updates.items()
            if update.by_columns
        ),
    ]
    if beyond:
        raise InputError(f"The adapter {beyond[0]}, which an mlx-lm adapter cannot. {MERGE_INSTEAD}")


def mlx_config(
    model: nn.Module, role: Callable[[str], Role], modules: Iterable[str], rank: int, scale: float
) -> Config:
    """mlx-lm adapts the listed keys within each of the last layers, and by their whole path elsewhere."""
    depths = {id(layer): len(model.layers) - index for index, layer in enumerate(model.layers)}
    layers = {
        f"{path}.": depths[id(module)] for path, module in model.named_modules() if id(module) in depths
    }
    # mlx-vlm takes whole paths only.
    has_tower = any(role(path) == "tower" for path, _ in model.named_modules())
    keys, count = set(), 1
    for module in modules:
        layer = next((path for path in layers if module.startswith(path)), "")
        keys.add(module if has_tower else module.removeprefix(layer))
        count = max(count, layers.get(layer, 0))
    parameters = {"rank": rank, "scale": scale, "dropout": 0.0, "keys": sorted(keys)}
    return {"fine_tune_type": "lora", "num_layers": count, "lora_parameters": parameters}


def naming(folder: Source) -> Config:
    """How an adapter's config says which model it is for."""
    return {"model": folder.id, "basis": basis_id(basis_of(folder))}


def _weight_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """The unquantized weight shapes of the layers that can take LoRA."""
    shapes = {}
    for path, module in model.named_modules():
        if "scales" in module:
            shapes[f"{path}.weight"] = (
                *module.weight.shape[:-1],
                module.weight.shape[-1] * 32 // module.bits,
            )
        elif hasattr(module, "to_quantized") and "weight" in module:
            shapes[f"{path}.weight"] = module.weight.shape
    return shapes


def _distance(base: np.ndarray, copy: np.ndarray) -> float:
    """The largest distance between matching rows, relative to the row's norm (a usual one if tiny)."""
    base, copy = base.astype(np.float32), copy.astype(np.float32)
    lengths = np.linalg.norm(copy, axis=-1)
    return float((np.linalg.norm(base - copy, axis=-1) / np.maximum(lengths, np.median(lengths))).max())


def _for_tied_head(adapter: Adapter, is_tied: bool) -> dict[str, Update]:
    """mlx-lm's update of a tied embedding always reaches the head, so PEFT's two must be equal."""
    updates = dict(adapter.updates)
    if adapter.layout == "peft" and is_tied:
        heads = [updates.pop(name) for name in list(updates) if common_name(f"{name}.weight") == HEAD]
        embeddings = [update for name, update in updates.items() if is_token_embedding(name)]
        if len(heads) != len(embeddings) or (heads and not heads[0].equals(embeddings[0])):
            raise InputError(
                "The adapter changes a tied embedding and head apart, which an mlx-lm adapter cannot. "
                f"{MERGE_INSTEAD}"
            )
    return updates


def _parameters(
    module: str, shape: tuple[int, ...], patches: dict[Place, Update], rank: int, scale: float
) -> dict[str, np.ndarray]:
    *experts, rows, columns = shape
    count = experts[0] if experts else 1
    left, right = np.zeros((count, rows, rank), np.float32), np.zeros((count, rank, columns), np.float32)
    magnitudes = {}
    for place, update in patches.items():
        expert = place.start // (rows * columns)
        left[expert, :, : update.rank] = update.left.read() * (update.scale / scale)
        right[expert, : update.rank] = update.right.read()
        if update.magnitude:
            magnitudes[f"{module}.m"] = update.magnitude.read()
    if experts and magnitudes:
        raise InputError(f"mlx-lm has no DoRA for the experts in {module}. {MERGE_INSTEAD}")
    if experts:
        first, second = right, left
    else:
        first, second = (left[0], right[0]) if is_embedding(module) else (right[0].T, left[0].T)
    factors = {f"{module}.lora_a": first, f"{module}.lora_b": second}
    return {name: np.ascontiguousarray(factor) for name, factor in factors.items()} | magnitudes
