"""Prepare a source for planning, in four steps.

1. `dequantized` presents an MLX folder's quantized weights as floats, which are decoded when read.
2. `intake/` puts right the names and the config that a trainer left.
3. `float_source` decides which adapters belong in the model, and merges them lazily.
4. `map_checkpoint` chooses the repairs, builds the MLX model, and maps the source's tensors onto it.
"""

import os
import re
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
from mlx_assay.checkpoint.config import context_length, text_section
from mlx_assay.checkpoint.formats.shards import has_weights
from mlx_assay.checkpoint.locate import Subfolder, model_inside, open_source
from mlx_assay.checkpoint.lora import ADAPTER_CONFIG, Adapter, open_adapter, read_adapter, with_adapter
from mlx_assay.checkpoint.lora.beside import holds_adapter
from mlx_assay.checkpoint.quantized import Packed, without_quantization
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.tensor import BFLOAT16, FLOAT_DTYPES
from mlx_assay.checkpoint.tied import has_head, head_name, with_tie_settled
from mlx_assay.convert.intake import taken_in
from mlx_assay.convert.intake.kinds import explained
from mlx_assay.convert.options import NO_ADAPTER, Options
from mlx_assay.errors import ContextNeeded, InputError
from mlx_assay.models.config import is_tied
from mlx_assay.models.family import Family, block_number, is_own_fault
from mlx_assay.models.fixes import fixes_for
from mlx_assay.models.layouts import is_unused, lenient_sanitize, with_interleaved_codes
from mlx_assay.models.mapping import MappedTensor, Misfit, check_fit, map_tensors, some_tensors
from mlx_assay.models.registry import family_for
from mlx_assay.models.repairs import Takes, longrope_choice, moves_in, original_context, repaired, retyping
from mlx_assay.quantize.width import AFFINE_BITS, AFFINE_GROUPS, FLOAT_MODES, Width
from mlx_assay.transforms import Transform
from mlx_assay.transforms.adapters import moved_adapter, rebased_adapter, way_into
from mlx_assay.transforms.basis import basis_of
from mlx_assay.transforms.transform import REPAIRED_FROM, moved, undoing

_SIZE = re.compile(r"_size$|_dim$|_rank$|experts$")


def dequantized(checkpoint: Checkpoint, dtype: np.dtype | None) -> Checkpoint:
    """The values of `mx.dequantize` in `dtype`, or else in the model's. A float folder is left as it is."""
    tensors = dict(checkpoint.tensors)
    modules = [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]
    modules = [module for module in modules if f"{module}.weight" in tensors]
    if not checkpoint.is_mlx or not modules:
        return checkpoint
    floats = [tensors[f"{module}.scales"] for module in modules] + list(tensors.values())
    dtype = dtype or next((part.dtype for part in floats if part.dtype in FLOAT_DTYPES.values()), BFLOAT16)
    packed, settings = {}, _stored_widths(checkpoint)
    for module in modules:
        if f"{module}.global_scale" in tensors:
            raise InputError(f"{module} has a global scale, which is not supported. Convert the float model.")
        names = [f"{module}.{part}" for part in ("weight", "scales", "biases")]
        parts = tuple(tensors.pop(name) for name in names if name in tensors)
        width = _width(module, parts, settings)
        tensors[names[0]] = decoded = _decoded(parts, width, dtype)
        packed[names[0]] = Packed(width.bits, width.group_size, width.mode, parts, decoded)
    config = without_quantization(checkpoint.config) | dict.fromkeys(("dtype", "torch_dtype"), dtype.name)
    return replace(checkpoint, config=config, tensors=tensors, packed=packed, decoded_from="mlx")


def _stored_widths(checkpoint: Checkpoint) -> Config:
    """The config's widths. Without them, a projection that takes the hidden state tells the usual group."""
    if isinstance(listed := checkpoint.config.get("quantization"), dict):
        return listed
    hidden = text_section(checkpoint.config).get("hidden_size")
    for name, scales in checkpoint.tensors.items():
        if re.search(r"(qk?v?|up)_proj\.scales$", name) and type(hidden) is int and scales.size > 1:
            return {"group_size": hidden // scales.shape[-1]}
    return {}


def _width(module: str, parts: tuple[LazyTensor, ...], settings: Config) -> Width:
    """Infer a width from the shapes. Configs omit some modules, so the config only breaks a tie."""
    words, scales = parts[:2]
    if scales.dtype == np.uint8:
        widths = [Width(*sizes, mode) for mode, sizes in FLOAT_MODES.items()]
    else:
        widths = [Width(bits, group_size) for bits in AFFINE_BITS for group_size in AFFINE_GROUPS]
    if len(words.shape) > 1 and words.size and (scales.is_float or scales.dtype == np.uint8):
        stored = [(part.shape, part.dtype) for part in parts]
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
    given = open_source(source, revision) if isinstance(source, str | Path) else source
    files = model_inside(given)
    dtype = FLOAT_DTYPES[options.dtype] if options.dtype else None
    own = _sole_adapter(files, options)
    checkpoint = _as_model(_base_of(own) if own else open_checkpoint(files), options)
    if files is not given:
        inner = f"{given.id}/{files.folder}" if isinstance(files, Subfolder) else files.id
        checkpoint = checkpoint.noting(f"The model is taken from {inner}.")
    if not merges:
        return checkpoint
    adapters, notes = _adapters(files, own, options)
    for adapter in adapters:
        # A changed weight loses its codes, and keeps its width.
        merged = with_adapter(checkpoint, mergeable_adapter(adapter, checkpoint), dtype)
        checkpoint = replace(merged, packed=checkpoint.packed)
    # A download is held against its hash later. A folder's files can be checked before any work.
    for name in checkpoint.companions if files.revision is None else ():
        check_companion(checkpoint.source, name)
    # A folder's record must name what opens this model again, and the base alone would not.
    checkpoint.source.id, checkpoint.source.revision = files.id, files.revision
    return replace(checkpoint, notes=(*checkpoint.notes, *notes))


def mergeable_adapter(adapter: Adapter, checkpoint: Checkpoint) -> Adapter:
    """The adapter for this checkpoint's tensors, and in their basis."""
    way = way_into(adapter, basis_of(checkpoint.source))
    # A basis names the tensors of a folder, so the adapter is mapped while it has those.
    if REPAIRED_FROM in checkpoint.config:
        return rebased_adapter(fitted_adapter(adapter, checkpoint), way)
    return fitted_adapter(rebased_adapter(adapter, way), checkpoint)


def fitted_adapter(adapter: Adapter, checkpoint: Checkpoint) -> Adapter:
    """The adapter for this checkpoint's tensors, whether it was trained before a repair or after one."""
    if REPAIRED_FROM in checkpoint.config:
        return moved_adapter(adapter, moves_in(checkpoint.config))
    if adapter.layout == "peft" or not fixes_for(str(checkpoint.config.get("model_type"))).mends:
        return adapter
    with describing(checkpoint):
        repair = retyping(family_for(checkpoint.config).translate_config(checkpoint))
    return moved_adapter(adapter, undoing(repair.moves)) if repair else adapter


def merged_adapters(files: Source, options: Options) -> list[Adapter]:
    """The adapters that `float_source` merges, in order."""
    files = model_inside(files)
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
        is_held = _is_held(files, own, Options(model_type=options.model_type))
        if is_held:
            return others, [f"The weights in {files.id} hold its adapter already, so it is not merged again."]
        if is_held is None and others == given:
            raise _ambiguous(files, own)
    if own:
        return [own, *others], [f"The adapter in {files.id} is merged in."]
    if ADAPTER_CONFIG in files.files and not given:
        return [], [f"{ADAPTER_CONFIG} is left aside. If its adapter belongs in the model, add --adapter."]
    return given, []


def _is_held(files: Source, adapter: Adapter, options: Options) -> bool | None:
    if not adapter.base:
        return None
    model = _as_model(open_checkpoint(files), options)
    try:
        return holds_adapter(model, _as_model(_base_of(adapter), options), adapter)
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
    floats = (
        _tie_settled(_as_floats(checkpoint, options)) if checkpoint.is_mlx else _as_model(checkpoint, options)
    )
    return map_checkpoint(floats, options, lambda _: not checkpoint.is_mlx)


def map_checkpoint(checkpoint: Checkpoint, options: Options, takes: Takes = lambda _: True) -> SourceModel:
    """Build the MLX model for the result of `float_source`, and find each parameter's source tensors.

    `takes` may decline any repair.
    """
    try:
        return _mapped(checkpoint, options, takes)
    except (Misfit, Undescribed) as error:
        # mlx-vlm often knows a family only as its maker released it, and transformers saves it another way.
        if family_for(checkpoint.config).runtime != "mlx-vlm" or not _is_sound(checkpoint):
            raise
        raise InputError(
            f"transformers loads this checkpoint, but mlx-vlm's {checkpoint.config['model_type']} does "
            f"not take this layout or these settings ({error.cause}).\n"
            "Convert the model as its maker released it, or try a newer mlx-vlm."
        ) from error


def _is_sound(checkpoint: Checkpoint) -> bool:
    from mlx_assay.reference.definition import fits_transformers

    return fits_transformers(checkpoint)


def _mapped(checkpoint: Checkpoint, options: Options, takes: Takes) -> SourceModel:
    if "model_file" in checkpoint.config:
        raise InputError(
            "config.json asks for MLX code of its own (model_file), which is never run, even with "
            "--trust-remote-code. Remove the key to use mlx-lm's definition."
        )
    family = family_for(checkpoint.config)
    with describing(checkpoint):
        config = family.translate_config(checkpoint)
        mended = repaired(config, checkpoint.tensors, _context(family, config, options), takes)
        if mended.config["model_type"] != config["model_type"]:
            family = family_for(mended.config)
        config, moves = mended.config, mended.moves
        model = family.build(config)
    sanitize = lenient_sanitize(model, checkpoint.config)
    weights = map_tensors(checkpoint.tensors, model, checkpoint.packed, lambda w: sanitize(moved(w, moves)))
    try:
        check_fit(weights, model)
    except Misfit as misfit:
        raise _explained(misfit, checkpoint, config) from misfit
    weights = with_interleaved_codes(weights, checkpoint)
    notes = (*checkpoint.notes, *_left_out(checkpoint, config, weights))
    return SourceModel(replace(checkpoint, notes=notes), family, config, model, weights, mended.transforms)


def _explained(misfit: Misfit, checkpoint: Checkpoint, config: Config) -> InputError:
    """The most exact cause that is known: another kind of checkpoint, or the key that is wrong."""
    if not misfit.missing and misfit.surplus and misfit.surplus == [head_name(misfit.surplus)]:
        return AlwaysTied(config)
    if kind := explained(checkpoint, misfit.missing, misfit.surplus):
        return kind
    settings = text_section(config)
    keys = [key for key, value in settings.items() if _SIZE.search(key) and value in misfit.sizes]
    layers = {block_number(name) for name in misfit.missing or misfit.surplus}
    held = {block_number(name) for name in checkpoint.tensors}
    count = settings.get("num_hidden_layers")
    if type(count) is int and layers and all(n is not None and (n >= count or n not in held) for n in layers):
        keys = ["num_hidden_layers"]
    said = "".join(f" ({key} is {settings[key]})" for key in keys if len(keys) == 1)
    if checkpoint.declared is not None:
        return InputError(f"{misfit.cause}{said}, so this is no {config['model_type']}. Check --model-type.")
    return Misfit(misfit.cause + said)


class AlwaysTied(InputError):
    def __init__(self, config: Config) -> None:
        super().__init__(
            f"mlx-lm's {config['model_type']} always ties its head to the embedding, and this model has its "
            "own lm_head.weight. Train it with the head left alone, or kept tied."
        )


def _fits(checkpoint: Checkpoint) -> bool:
    # Comparing a tied head with its embedding would read both.
    tie = is_tied(checkpoint) and not has_head(checkpoint.tensors)
    try:
        _mapped(with_tie_settled(checkpoint, tie), Options(), lambda _: True)
    except AlwaysTied:
        return True
    except InputError:
        return False
    return True


@contextmanager
def describing(checkpoint: Checkpoint) -> Iterator[None]:
    """The definitions check little, and so a bad value in a config ends in any kind of error."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if is_own_fault(error):
            raise
        model_type = checkpoint.config["model_type"]
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0][:300]
        raise Undescribed(model_type, cause) from error


class Undescribed(InputError):
    def __init__(self, model_type: str, cause: str) -> None:
        self.cause = cause
        super().__init__(
            f"config.json does not describe a {model_type} model: {cause}. Mend it or download it again."
        )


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
    with describing(checkpoint):
        choice = longrope_choice(family.translate_config(checkpoint))
    if choice:
        raise ContextNeeded(*choice)


def _left_out(checkpoint: Checkpoint, config: Config, weights: dict[str, MappedTensor]) -> list[str]:
    """A note that names the tensors which the model's `sanitize` silently dropped."""
    used = {source for weight in weights.values() for source in weight.sources}
    dropped = sorted(name for name in checkpoint.tensors.keys() - used if not is_unused(name, config))
    if "lm_head.weight" in dropped:
        raise AlwaysTied(config)
    return [f"MLX's {config['model_type']} has no use for {some_tensors(dropped)}."] if dropped else []


def _base_of(adapter: Adapter) -> Checkpoint:
    way_out = f"Give the model as the source, with --adapter {adapter.source.id}."
    if not adapter.base:
        raise InputError(f"{adapter.source.id} is an adapter that does not name its model. {way_out}")
    try:
        # PEFT ignores the revision of a base that is a folder.
        return open_checkpoint(adapter.base, None if os.path.isdir(adapter.base) else adapter.base_revision)  # noqa: PTH112
    except InputError as error:
        raise InputError(f"{error}\nThat is the base model of this adapter. {way_out}") from error


def _as_model(checkpoint: Checkpoint, options: Options) -> Checkpoint:
    return _tie_settled(taken_in(_as_floats(checkpoint, options), options.model_type, _fits))


def _as_floats(checkpoint: Checkpoint, options: Options) -> Checkpoint:
    return dequantized(checkpoint, FLOAT_DTYPES[options.dtype] if options.dtype else None)


def _tie_settled(checkpoint: Checkpoint) -> Checkpoint:
    return with_tie_settled(checkpoint, is_tied(checkpoint))
