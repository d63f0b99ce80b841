"""Choose each tensor's dtype and width, and the config that describes them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.lora.merge import AdaptedSource
from mlx_assay.checkpoint.quantized import Packed
from mlx_assay.checkpoint.source import DRAFT_FOLDER
from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
from mlx_assay.checkpoint.tokenizer import stop_id_notes, with_stop_ids
from mlx_assay.convert.draft import has_draft_head, source_head
from mlx_assay.convert.options import Options, preset_bits
from mlx_assay.convert.plan import Plan, PlannedTensor
from mlx_assay.convert.write.encode import keeps_codes
from mlx_assay.convert.write.qat import lies_on_grid
from mlx_assay.errors import InputError
from mlx_assay.models.family import Family, Role
from mlx_assay.models.mapping import MappedTensor
from mlx_assay.models.repairs import CONTEXT
from mlx_assay.quantize.width import AFFINE_GROUPS, Width
from mlx_assay.transforms import Transform
from mlx_assay.units import format_bytes

# A small error in a router changes which experts run. Towers and projectors are small and sensitive.
_FLOAT_ROLES = ("router", "tower", "projector")
# It holds every narrower grid too.
_USUAL_GRID = Width(8, 32)
_GRID_SAMPLE, _GRID_TRIALS, _HUB_REQUESTS = 1024, 3, 8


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
    plan = _plan_weights(checkpoint, family, config, model, weights, options, fixed or {})
    draft, draft_notes = _plan_draft(checkpoint, family, config, plan, options)
    notes = (
        *checkpoint.notes,
        *plan.notes,
        *draft_notes,
        *stop_id_notes(checkpoint),
        *(
            f"{name} gains image settings that mlx-vlm would otherwise take from defaults of its own."
            for name in (family.json_files(checkpoint, config) if family.image_inputs else ())
            if name.endswith("processor_config.json")
        ),
        *(transform.words for transform in transforms if transform.id != CONTEXT),
        *(f"Stock {difference}." for difference in family.deviations(config)),
    )
    config, companions = with_stop_ids(plan.config, checkpoint), tuple(checkpoint.companions)
    return replace(
        plan,
        config=config,
        companions=companions,
        notes=notes,
        transforms=transforms,
        draft=draft,
        weights_file=family.weights_file,
    )


def _plan_draft(
    checkpoint: Checkpoint, family: Family, config: Config, main: Plan, options: Options
) -> tuple[Plan | None, list[str]]:
    """The head gets the model's usual width and its dtype. A head that cannot be used stops nothing."""
    if not has_draft_head(checkpoint):
        return None, []
    try:
        head = source_head(checkpoint, config)
    except InputError as error:
        return None, [f"The multi-token prediction head is left out. {error}"]
    from mlx_assay.upstream.mlx_vlm.drafts import kept_in_floats

    floats = kept_in_floats(config, head.weights)

    def role(path: str) -> Role:
        # Every draft passes through the projection that joins the two inputs.
        joins = re.search(r"(^|\.)(fc|eh?_proj|h_proj|input_proj)$", path)
        return "projector" if joins or path in floats else family.role(path)

    width = options.width
    own = Options(dequantize=options.dequantize, dtype=options.dtype)
    if width and not (options.experts_only and all(role(name) != "expert" for name in head.weights)):
        sizes: Config = {"bits": width.bits, "group_size": options.group_size, "mode": width.mode}
        own = Options(dtype=main.config["dtype"], experts_only=options.experts_only, **sizes)
    plan = _plan_weights(
        head.checkpoint, replace(family, role=role), head.config, head.model, head.weights, own, {}
    )
    note = (
        f"The multi-token prediction head is written to {DRAFT_FOLDER}/ ({format_bytes(plan.nbytes)} more). "
        "mlx-vlm takes that folder as --draft-model."
    )
    return plan, [note]


def _plan_weights(
    checkpoint: Checkpoint,
    family: Family,
    config: Config,
    model: nn.Module,
    weights: Mapping[str, MappedTensor],
    options: Options,
    fixed: Mapping[str, PlannedTensor],
) -> Plan:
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
    notes = [*_notes(quantizable, wanted, widths), *_source_notes(checkpoint, weights, widths, options)]
    grids, grid_notes = _trained_grids(checkpoint, weights, widths, options)
    widths |= grids
    tensors = [
        fixed.get(each.name) or replace(each, width=widths.get(each.name), keeps_grid=each.name in grids)
        for each in tensors
    ]
    config = config | {"dtype": dtype.name, "torch_dtype": dtype.name}
    return with_quantization_config(Plan(config, tuple(tensors), (), (*notes, *grid_notes)), model)


def _trained_grids(
    checkpoint: Checkpoint,
    weights: Mapping[str, MappedTensor],
    widths: Mapping[str, Width | None],
    options: Options,
) -> tuple[dict[str, Width], list[str]]:
    """The weights whose floats lie on a grid, each with the width that keeps it. Their starts are read."""
    changed = checkpoint.source.changed if isinstance(checkpoint.source, AdaptedSource) else ()
    starts = {
        name: (weight.spans[0], width)
        for name, weight in weights.items()
        if (width := widths.get(name)) and width.mode == "affine" and weight.spans and weight.size
        if weight.spans[0].source not in changed and not checkpoint.decoded_from
    }

    def sample(name: str) -> np.ndarray:
        source, start, stop = starts[name][0]
        return checkpoint.tensors[source].peek(start, min(stop, start + _GRID_SAMPLE))

    def keeping(values: np.ndarray, width: Width) -> Width | None:
        groups = [group for group in sorted(AFFINE_GROUPS, reverse=True) if group <= width.group_size]
        narrower = (replace(width, group_size=group) for group in groups[: 1 if options.group_size else None])
        return next((each for each in narrower if lies_on_grid(values, each)), None)

    # On the Hub each sample is a request, so a few weights decide whether the others are looked at.
    names = sorted(starts, key=_layer_order)
    tried = names[len(names) // 2 :][:_GRID_TRIALS]
    if not any(lies_on_grid(sample(name), _USUAL_GRID) for name in tried):
        return {}, []
    with ThreadPoolExecutor(_HUB_REQUESTS) as pool:
        samples = dict(zip(names, pool.map(sample, names), strict=True))
    may_keep = options.method == "rtn" and not options.has_budget
    kept = {name: width for name in names if may_keep and (width := keeping(samples[name], starts[name][1]))}
    notes = []
    if kept:
        shown = ", ".join(sorted(set(map(str, kept.values()))))
        notes.append(
            f"{len(kept)} weights lie on a grid already, as quantization-aware training leaves them. "
            f"They keep it ({shown})."
        )
    if lost := sum(name not in kept and lies_on_grid(samples[name], _USUAL_GRID) for name in names):
        notes.append(
            f"{lost} weights lie on a grid already, which these options round away. "
            "Plain --bits 4 keeps a 4-bit grid."
        )
    return kept, notes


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
