"""Prepare a source for planning, in three steps.

1. `dequantized` presents an MLX folder's quantized weights as floats, which are decoded when read.
2. `float_source` decides which adapters belong in the model, and merges them lazily.
3. `map_checkpoint` chooses the repairs, builds the MLX model, and maps the source's tensors onto it.
"""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config, LazyTensor, open_checkpoint
from mlx_assay.checkpoint.arrays import mlx_dtype, to_mlx, to_numpy
from mlx_assay.checkpoint.companions import check_companion
from mlx_assay.checkpoint.config import context_length
from mlx_assay.checkpoint.formats.shards import has_weights
from mlx_assay.checkpoint.locate import open_source
from mlx_assay.checkpoint.lora import ADAPTER_CONFIG, Adapter, open_adapter, read_adapter, with_adapter
from mlx_assay.checkpoint.lora.beside import holds_adapter
from mlx_assay.checkpoint.quantized import Packed, without_quantization
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.tensor import BFLOAT16, FLOAT_DTYPES
from mlx_assay.checkpoint.tied import with_tie_settled
from mlx_assay.convert.options import NO_ADAPTER, Options
from mlx_assay.errors import ContextNeeded, InputError
from mlx_assay.models.config import is_tied
from mlx_assay.models.family import Family
from mlx_assay.models.fixes import fixes_for
from mlx_assay.models.layouts import is_unused, lenient_sanitize, with_interleaved_codes
from mlx_assay.models.mapping import MappedTensor, check_fit, map_tensors, some_tensors
from mlx_assay.models.registry import family_for
from mlx_assay.models.repairs import Takes, longrope_choice, moves_in, original_context, repaired, retyping
from mlx_assay.quantize.width import AFFINE_BITS, AFFINE_GROUPS, FLOAT_MODES, Width
from mlx_assay.transforms import Transform
from mlx_assay.transforms.adapters import moved_adapter
from mlx_assay.transforms.transform import REPAIRED_FROM, moved, undoing


def dequantized(checkpoint: Checkpoint, dtype: np.dtype | None) -> Checkpoint:
    """The values of `mx.dequantize` in `dtype`, or else in the model's. A float folder is left as it is."""
    tensors = dict(checkpoint.tensors)
    modules = [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]
    modules = [module for module in modules if f"{module}.weight" in tensors]
    if not checkpoint.is_mlx or not modules:
        return checkpoint
    floats = [tensors[f"{module}.scales"] for module in modules] + list(tensors.values())
    dtype = dtype or next((part.dtype for part in floats if part.dtype in FLOAT_DTYPES.values()), BFLOAT16)
    packed = {}
    for module in modules:
        if f"{module}.global_scale" in tensors:
            raise InputError(f"{module} has a global scale, which is not supported. Convert the float model.")
        names = [f"{module}.{part}" for part in ("weight", "scales", "biases")]
        parts = tuple(tensors.pop(name) for name in names if name in tensors)
        width = _width(module, parts, checkpoint.config.get("quantization"))
        tensors[names[0]] = decoded = _decoded(parts, width, dtype)
        packed[names[0]] = Packed(width.bits, width.group_size, width.mode, parts, decoded)
    config = without_quantization(checkpoint.config) | dict.fromkeys(("dtype", "torch_dtype"), dtype.name)
    return replace(checkpoint, config=config, tensors=tensors, packed=packed, decoded_from="mlx")


def _width(module: str, parts: tuple[LazyTensor, ...], quantization: Config | None) -> Width:
    """Infer a width from the shapes. Configs omit some modules, so the config only breaks a tie."""
    words, scales = parts[:2]
    if scales.dtype == np.uint8:
        widths = [Width(*sizes, mode) for mode, sizes in FLOAT_MODES.items()]
    else:
        widths = [Width(bits, group_size) for bits in AFFINE_BITS for group_size in AFFINE_GROUPS]
    if len(words.shape) > 1 and words.size and (scales.is_float or scales.dtype == np.uint8):
        stored = [(part.shape, part.dtype) for part in parts]
        settings = quantization if isinstance(quantization, dict) else {}
        listed = settings[module] if isinstance(settings.get(module), dict) else settings

        def fits(width: Width) -> bool:
            shape = (*words.shape[:-1], words.shape[-1] * 32 // width.bits)
            expected = [part[1:] for part in width.stored(module, shape, scales.dtype)]
            return expected == stored and shape[-1] % width.group_size == 0

        fitting = list(filter(fits, widths))
        chosen = [width for width in fitting if width.group_size == listed.get("group_size")]
        chosen = chosen or [width for width in fitting if width.bits == listed.get("bits")] or fitting
        if len(chosen) == 1:
            return chosen[0]
    raise InputError(
        f"The tensors of {module} do not fit the quantization in config.json. Download the model again."
    )


def _decoded(parts: tuple[LazyTensor, ...], width: Width, dtype: np.dtype) -> LazyTensor:
    def rows(start: int, stop: int) -> np.ndarray:
        words, *others = (part.read_rows(start, stop) for part in parts)
        if width.mode == "affine":
            others = [values.astype(dtype, copy=False) for values in others]
        settings = {"group_size": width.group_size, "bits": width.bits, "mode": width.mode}
        return to_numpy(mx.dequantize(*map(to_mlx, (words, *others)), **settings, dtype=mlx_dtype(dtype)))

    *outer, words = parts[0].shape
    return LazyTensor.by_rows((*outer, words * 32 // width.bits), dtype, rows)


class SourceModel(NamedTuple):
    checkpoint: Checkpoint
    """With the source's own config. The other fields are the folder's, after the transforms."""
    family: Family
    config: Config
    model: nn.Module
    weights: dict[str, MappedTensor]
    transforms: tuple[Transform, ...]


def float_source(
    source: str | Path | Source, revision: str | None, options: Options, *, merges: bool = True
) -> Checkpoint:
    """The source as float tensors under its own names. Adapters are merged in unless `merges` is false."""
    files = open_source(source, revision) if isinstance(source, str | Path) else source
    dtype = FLOAT_DTYPES[options.dtype] if options.dtype else None
    own = _sole_adapter(files, options)
    checkpoint = _as_floats(_base_of(files, own.base) if own else open_checkpoint(files), options)
    if not merges:
        return checkpoint
    adapters, notes = _adapters(files, own, options)
    for adapter in adapters:
        # A changed weight loses its codes, and keeps its width.
        merged = with_adapter(checkpoint, fitted_adapter(adapter, checkpoint), dtype)
        checkpoint = replace(merged, packed=checkpoint.packed)
    # A download is held against its hash later. A folder's files can be checked before any work.
    for name in checkpoint.companions if files.revision is None else ():
        check_companion(checkpoint.source, name)
    # A folder's record must name what opens this model again, and the base alone would not.
    checkpoint.source.id, checkpoint.source.revision = files.id, files.revision
    return replace(checkpoint, notes=(*checkpoint.notes, *notes))


def fitted_adapter(adapter: Adapter, checkpoint: Checkpoint) -> Adapter:
    """The adapter for this checkpoint's tensors, whether it was trained before a repair or after one."""
    if REPAIRED_FROM in checkpoint.config:
        return moved_adapter(adapter, moves_in(checkpoint.config))
    if adapter.layout == "peft" or not fixes_for(str(checkpoint.config.get("model_type"))).mends:
        return adapter
    with _describing(checkpoint):
        repair = retyping(family_for(checkpoint.config).translate_config(checkpoint))
    return moved_adapter(adapter, undoing(repair.moves)) if repair else adapter


def merged_adapters(files: Source, options: Options) -> list[Adapter]:
    """The adapters that `float_source` merges, in order."""
    return _adapters(files, _sole_adapter(files, options), options)[0]


def _sole_adapter(files: Source, options: Options) -> Adapter | None:
    """The source's adapter, if the source holds no model of its own."""
    if ADAPTER_CONFIG not in files.files or (CONFIG in files.files and has_weights(files)):
        return None
    if options.adapter == NO_ADAPTER:
        raise InputError(
            f"{files.id} holds only an adapter. Leave out --adapter none, or give its base model."
        )
    return read_adapter(files)


def _adapters(files: Source, own: Adapter | None, options: Options) -> tuple[list[Adapter], list[str]]:
    """The adapters to merge, in order, and notes for the user. `own` is the result of `_sole_adapter`."""
    if options.adapter == NO_ADAPTER:
        return [], []
    given = [open_adapter(options.adapter)] if options.adapter else []
    others = [adapter for adapter in given if adapter.source.id != files.id]
    # transformers applies a PEFT adapter that lies beside the weights. mlx-lm leaves its own aside.
    if not own and ADAPTER_CONFIG in files.files and any(n.startswith("adapter_model.") for n in files.files):
        own = read_adapter(files)
        is_held = _is_held(files, own)
        if is_held:
            return others, [f"The weights in {files.id} hold its adapter already, so it is not merged again."]
        if is_held is None and others == given:
            raise _ambiguous(files, own)
    if own:
        return [own, *others], [f"The adapter in {files.id} is merged in."]
    if ADAPTER_CONFIG in files.files and not given:
        return [], [f"{ADAPTER_CONFIG} is left aside. If its adapter belongs in the model, add --adapter."]
    return given, []


def _is_held(files: Source, adapter: Adapter) -> bool | None:
    if not adapter.base:
        return None
    model = _as_floats(open_checkpoint(files), Options())
    try:
        return holds_adapter(model, _as_floats(open_checkpoint(adapter.base), Options()), adapter)
    except InputError:
        return None


def _ambiguous(files: Source, adapter: Adapter) -> InputError:
    source = shlex.quote(files.id)
    command = f"mlx-assay convert {source}" + (f" --revision {files.revision}" if files.revision else "")
    base = (
        f"Its base model, {adapter.base!r}, is not at hand or does not tell"
        if adapter.base
        else "It names no base"
    )
    return InputError(
        f"{files.id} holds an adapter beside weights that may have it merged in already. "
        f"{base}. Which is meant?\n"
        f"  The weights as they are:   {command} --adapter {NO_ADAPTER}\n"
        f"  The adapter added to them: {command} --adapter {source}"
    )


def open_weights(checkpoint: Checkpoint, options: Options) -> SourceModel:
    """Map an MLX folder as it is, and any other source as its folder would be. No adapter is merged."""
    return map_checkpoint(_as_floats(checkpoint, options), options, lambda _: not checkpoint.is_mlx)


def map_checkpoint(checkpoint: Checkpoint, options: Options, takes: Takes = lambda _: True) -> SourceModel:
    """Build the MLX model for the result of `float_source`, and find each parameter's source tensors.

    `takes` may decline any repair.
    """
    if "model_file" in checkpoint.config:
        raise InputError(
            "config.json asks for MLX code of its own (model_file), which is never run, even with "
            "--trust-remote-code. Remove the key to use mlx-lm's definition."
        )
    family = family_for(checkpoint.config)
    with _describing(checkpoint):
        config = family.translate_config(checkpoint)
        mended = repaired(config, checkpoint.tensors, _context(family, config, options), takes)
        if mended.config["model_type"] != config["model_type"]:
            family = family_for(mended.config)
        config, moves = mended.config, mended.moves
        model = family.build(config)
    sanitize = lenient_sanitize(model, checkpoint.config)
    weights = map_tensors(checkpoint.tensors, model, checkpoint.packed, lambda w: sanitize(moved(w, moves)))
    check_fit(weights, model)
    weights = with_interleaved_codes(weights, checkpoint)
    notes = (*checkpoint.notes, *_left_out(checkpoint, config, weights))
    return SourceModel(replace(checkpoint, notes=notes), family, config, model, weights, mended.transforms)


@contextmanager
def _describing(checkpoint: Checkpoint) -> Iterator[None]:
    """The definitions check little, and so a bad value in a config ends in any kind of error."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        model_type = checkpoint.config["model_type"]
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0][:300]
        raise InputError(
            f"config.json does not describe a {model_type} model: {cause}. Mend it or download it again."
        ) from error


def _context(family: Family, config: Config, options: Options) -> int | None:
    if options.context and family.runtime is None:
        raise InputError("--context is for models that predict text. Leave it out.")
    asked = context_length(config) if isinstance(options.context, str) else options.context
    if not options.cap_context:
        return asked
    original = original_context(config)
    if (asked or 0) > original:
        raise InputError(f"--cap-context stands for --context {original}. Give only one of the two.")
    return asked or original


def require_context(files: Source, options: Options) -> None:
    """Raise ContextNeeded if the options leave LongRoPE's set open. No weight is read."""
    if options.context or options.cap_context:
        return
    # Most configs settle it, and then the headers are not read twice.
    if CONFIG in files.files and b"long_factor" not in files.path(CONFIG).read_bytes():
        return
    checkpoint = float_source(files, None, options, merges=False)
    family = family_for(checkpoint.config)
    with _describing(checkpoint):
        choice = longrope_choice(family.translate_config(checkpoint))
    if choice:
        raise ContextNeeded(*choice)


def _left_out(checkpoint: Checkpoint, config: Config, weights: dict[str, MappedTensor]) -> list[str]:
    """A note that names the tensors which the model's `sanitize` silently dropped."""
    used = {source for weight in weights.values() for source in weight.sources}
    dropped = sorted(name for name in checkpoint.tensors.keys() - used if not is_unused(name, config))
    if "lm_head.weight" in dropped:
        raise InputError(f"mlx-lm's {config['model_type']} always ties its head, and this model has its own.")
    return [f"MLX's {config['model_type']} has no use for {some_tensors(dropped)}."] if dropped else []


def _base_of(adapter: Source, base: str | None) -> Checkpoint:
    way_out = f"Give the model as the source, with --adapter {adapter.id}."
    if not base:
        raise InputError(f"{adapter.id} is an adapter that does not name its model. {way_out}")
    try:
        return open_checkpoint(base)
    except InputError as error:
        raise InputError(f"{error}\nThat is the base model of this adapter. {way_out}") from error


def _as_floats(checkpoint: Checkpoint, options: Options) -> Checkpoint:
    checkpoint = dequantized(checkpoint, FLOAT_DTYPES[options.dtype] if options.dtype else None)
    return with_tie_settled(checkpoint, is_tied(checkpoint))
