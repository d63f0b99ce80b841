"""Choose each tensor's dtype and width, and the config that describes them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace

import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.quantized import Packed
from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
from mlx_assay.checkpoint.tokenizer import stop_id_notes, with_stop_ids
from mlx_assay.convert.options import Options, preset_bits
from mlx_assay.convert.plan import Plan, PlannedTensor
from mlx_assay.convert.write.encode import keeps_codes
from mlx_assay.errors import InputError
from mlx_assay.models.family import Family
from mlx_assay.models.mapping import MappedTensor
from mlx_assay.models.repairs import CONTEXT
from mlx_assay.quantize.width import AFFINE_GROUPS, Width
from mlx_assay.transforms import Transform

# A small error in a router changes which experts run. Towers and projectors are small and sensitive.
_FLOAT_ROLES = ("router", "tower", "projector")


def make_plan(
    checkpoint: Checkpoint,
    family: Family,
    config: Config,
    model: nn.Module,
    weights: Mapping[str, MappedTensor],
    options: Options,
    transforms: tuple[Transform, ...],
    fixed: Mapping[str, PlannedTensor] | None = None,
) -> Plan:
    """Give each tensor a dtype and a width. Tensors in `fixed` keep the ones that they have there."""
    fixed = fixed or {}
    packed = {} if options.dequantize else {name: w.packed for name, w in weights.items() if w.packed}
    quantizes = bool(packed or options.width or any(rule.width for rule in options.parsed_rules))
    dtype = _model_dtype(config, weights, options, quantizes)
    may_cast = getattr(model, "cast_predicate", lambda _: True)

    def stored_dtype(name: str, weight: MappedTensor) -> np.dtype:
        if not weight.is_float:
            return weight.dtype
        # A float conversion loses nothing unless it is told to.
        if (options.dtype or quantizes) and may_cast(name):
            return dtype
        return weight.dtype if weight.dtype in FLOAT_DTYPES.values() else FLOAT_DTYPES["float32"]

    tensors = [
        PlannedTensor(
            name,
            weight.shape,
            stored_dtype(name, weight),
            weight.sources,
            family.role(name.rpartition(".")[0]),
        )
        for name, weight in sorted(weights.items(), key=lambda item: _layer_order(item[0]))
    ]
    modules = {path: module for path, module in model.named_modules() if hasattr(module, "to_quantized")}
    quantizable = [
        tensor for tensor in tensors if tensor.name.endswith(".weight") and tensor.module in modules
    ]
    wanted = _wanted_widths(quantizable, model, modules, packed, options)
    wanted |= {name: tensor.width for name, tensor in fixed.items()}
    widths = {tensor.name: _fitted(wanted[tensor.name], tensor.shape[-1]) for tensor in quantizable}
    config = with_stop_ids(config, checkpoint) | {"dtype": dtype.name, "torch_dtype": dtype.name}
    plan = Plan(
        config,
        tuple(fixed.get(each.name) or replace(each, width=widths.get(each.name)) for each in tensors),
        tuple(checkpoint.companions),
        (
            *checkpoint.notes,
            *_notes(quantizable, wanted, widths),
            *_source_notes(checkpoint, weights, widths, options),
            *stop_id_notes(checkpoint),
            *(transform.words for transform in transforms if transform.id != CONTEXT),
            *(f"Stock {difference}." for difference in family.deviations(config)),
        ),
        transforms=transforms,
    )
    return with_quantization_config(plan, model)


def with_quantization_config(plan: Plan, model: nn.Module) -> Plan:
    """The plan with its widths written into its config.

    Every module that differs from the default is listed, floats too, since mlx-vlm and Swift assume the
    default otherwise.
    """
    config = {
        key: value for key, value in plan.config.items() if key not in ("quantization", "quantization_config")
    }
    widths = {tensor.module: tensor.width for tensor in plan.tensors if tensor.width}
    if widths:
        [(default, _)] = Counter(widths.values()).most_common(1)
        quantization: Config = asdict(default)
        for path, module in sorted(model.named_modules(), key=lambda item: _layer_order(item[0])):
            if hasattr(module, "to_quantized") and widths.get(path) != default:
                quantization[path] = asdict(widths[path]) if path in widths else False
        config |= {"quantization": quantization, "quantization_config": quantization}
    return replace(plan, config=config)


def _layer_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)


def _model_dtype(
    config: Config, weights: Mapping[str, MappedTensor], options: Options, quantizes: bool
) -> np.dtype:
    if options.dtype:
        return FLOAT_DTYPES[options.dtype]
    declared = config.get("dtype") or config.get("torch_dtype")
    if quantizes and isinstance(declared, str) and declared in FLOAT_DTYPES:
        return FLOAT_DTYPES[declared]
    sizes = {
        dtype: sum(weight.size for weight in weights.values() if weight.dtype == dtype)
        for dtype in reversed(FLOAT_DTYPES.values())
    }
    return max(sizes, key=sizes.__getitem__)


def _wanted_widths(
    tensors: Sequence[PlannedTensor],
    model: nn.Module,
    modules: Mapping[str, nn.Module],
    packed: Mapping[str, Packed],
    options: Options,
) -> dict[str, Width | None]:
    if options.experts_only and not any(tensor.role == "expert" for tensor in tensors):
        raise InputError("This model has no experts. Leave out --experts-only.")
    default = options.width
    family_choice = getattr(model, "quant_predicate", None) or (lambda path, module: True)

    def usual_width(tensor: PlannedTensor) -> Width | None:
        if not default or tensor.role in _FLOAT_ROLES or (options.experts_only and tensor.role != "expert"):
            return None
        if options.preset:
            return replace(default, bits=preset_bits(options.preset, tensor.module, len(model.layers)))
        choice = family_choice(tensor.module, modules[tensor.module])
        if isinstance(choice, dict):
            return Width(choice["bits"], choice["group_size"], choice.get("mode", "affine"))
        return default if choice else None

    def width_for(tensor: PlannedTensor) -> Width | None:
        """A quantized source keeps its width, unless the options ask for other bits, groups or mode."""
        usual = usual_width(tensor)
        if tensor.name not in packed:
            return usual
        stored = Width(*packed[tensor.name][:3])
        is_open = options.group_size is None and options.mode == "affine" and options.method == "rtn"
        return stored if not default or (is_open and usual and usual.bits == stored.bits) else usual

    wanted = {tensor.name: width_for(tensor) for tensor in tensors}
    for rule in options.parsed_rules:
        wanted |= {tensor.name: rule.width for tensor in rule.select(tensors)}
    return wanted


def _fitted(width: Width | None, inputs: int) -> Width | None:
    """The same bits in the largest group, up to the wanted one, that divides a row."""
    if width is None:
        return None
    if width.mode != "affine":
        return width if inputs % width.group_size == 0 else None
    groups = [group for group in AFFINE_GROUPS if group <= width.group_size and inputs % group == 0]
    return replace(width, group_size=max(groups)) if groups else None


def _notes(
    tensors: Sequence[PlannedTensor], wanted: Mapping[str, Width | None], chosen: Mapping[str, Width | None]
) -> tuple[str, ...]:
    changed: dict[tuple[int, int, Width | None], list[str]] = {}
    for tensor in tensors:
        if (width := wanted[tensor.name]) and width != chosen[tensor.name]:
            changed.setdefault((width.group_size, tensor.shape[-1], chosen[tensor.name]), []).append(
                tensor.module
            )
    return tuple(
        f"Groups of {group_size} do not divide rows of {inputs}, so "
        + (f"groups of {width.group_size} are used" if width else "floats are kept")
        + f" in {modules[0]}"
        + (f" and {len(modules) - 1} more." if len(modules) > 1 else ".")
        for (group_size, inputs, width), modules in changed.items()
    )


def _source_notes(
    checkpoint: Checkpoint,
    weights: Mapping[str, MappedTensor],
    widths: Mapping[str, Width | None],
    options: Options,
) -> Iterator[str]:
    """What becomes of a quantized source's codes."""
    coded = {
        name: w.packed for name, w in weights.items() if not checkpoint.packed.keys().isdisjoint(w.sources)
    }
    may_keep = options.method == "rtn" and not options.has_budget
    kept = [
        name
        for name, packed in coded.items()
        if may_keep and packed and keeps_codes(packed, widths.get(name))
    ]
    rounded = sum(widths.get(name) is not None for name in coded) - len(kept)
    if kept:
        shown = ", ".join(sorted({str(widths[name]) for name in kept}))
        yield f"The source's own codes ({shown}) are kept for {len(kept)} of its weights: no second rounding."
    if rounded:
        yield (
            f"The source is quantized already, so in {rounded} of its weights the errors add up. "
            "The float model would give a better result."
        )
    if (floats := len(coded) - len(kept) - rounded) and not options.dequantize:
        yield f"Floats are written for {floats} of the source's quantized weights."
