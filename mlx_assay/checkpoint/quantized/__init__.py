"""Checkpoints that another tool quantized, as float tensors that are decoded when they are read."""

from typing import NamedTuple

import numpy as np

from mlx_assay.checkpoint.quantized.bitsandbytes import four_bit_weights, int8_grids
from mlx_assay.checkpoint.quantized.detection import (
    SCALED_METHODS,
    SETTINGS_KEYS,
    declared_settings,
    has_mlx_codes,
    quantization_settings,
)
from mlx_assay.checkpoint.quantized.gptq import awq_grids, gptq_grids
from mlx_assay.checkpoint.quantized.grid import Grid, Packed, Undecoded
from mlx_assay.checkpoint.quantized.scaled import ACTIVATION_SCALE, FP8_DTYPES, mxfp4_grids, scaled_grids
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.tensor import BFLOAT16, FLOAT_DTYPES, LazyTensor
from mlx_assay.checkpoint.text import Config
from mlx_assay.errors import InputError
from mlx_assay.upstream.transformers.source import is_conv1d

__all__ = ["Packed", "decode", "has_mlx_codes", "quantization_settings", "without_quantization"]

_LAYOUTS = {"gptq": gptq_grids, "awq": awq_grids, "mxfp4": mxfp4_grids, "bitsandbytes": int8_grids}
_LAYOUTS |= dict.fromkeys(SCALED_METHODS, scaled_grids)


class Decoded(NamedTuple):
    config: Config
    tensors: dict[str, LazyTensor]
    codes_of: dict[str, str]
    """For each decoded tensor, the name of the stored tensor that holds its codes."""
    packed: dict[str, Packed]
    notes: tuple[str, ...] = ()
    method: str | None = None


def without_quantization(config: Config) -> Config:
    plain = {key: value for key, value in config.items() if key not in SETTINGS_KEYS}
    if isinstance(text := config.get("text_config"), dict):
        plain["text_config"] = without_quantization(text)
    return plain


def decode(source: Source, config: Config, tensors: dict[str, LazyTensor]) -> Decoded:
    declared = declared_settings(source, config).get("quant_method")
    # A family that is named after its method, as BitNet is, has layers of its own for these weights.
    if declared and declared == config.get("model_type"):
        return Decoded(config, tensors, {}, {})
    settings = quantization_settings(source, config, tensors)
    method = settings.get("quant_method")
    notes = [] if method == declared else [_stale_note(declared, method)]
    if not method:
        plain = without_quantization(config) if declared else config
        return Decoded(plain, _with_plain_fp8_widened(tensors), {}, {}, tuple(notes))
    if method not in _LAYOUTS:
        raise InputError(
            f"config.json has the quant_method {method[:80]}, and only {', '.join(_LAYOUTS)} are supported. "
            "Convert the float model instead."
        )
    stored = Undecoded(tensors)
    grids = list(_LAYOUTS[method](stored, settings))
    tabled = four_bit_weights(stored)
    decoded = {name: tensor for name, tensor in stored.tensors.items() if not ACTIVATION_SCALE.search(name)}
    if len(decoded) < len(stored.tensors):
        notes.append("The scales for activations and the cache are left out: MLX runs both in floats.")
    for name, tensor in decoded.items():
        if tensor.dtype in FP8_DTYPES:
            raise InputError(f"The checkpoint lacks the scales of {name}. Download it again.")
    dtype = _model_dtype(decoded, [grid for _, _, grid in grids])
    packed = {}
    for name, _, grid in grids:
        decoded[name] = _transposed(grid.decode(dtype)) if method == "mxfp4" else grid.decode(dtype)
        if kept := grid.packed(decoded[name]):
            packed[name] = kept
    if unfit := [(name, grid) for name, _, grid in grids if name not in packed]:
        notes.append(_unfit_note(method, _described(unfit[0][1]), [name for name, _ in unfit]))
    if tabled:
        decoded |= {name: weight.cast(dtype) for name, weight in tabled.items()}
        notes.append(_unfit_note(method, "NF4 or FP4 codes", list(tabled)))
    codes_of = {name: codes for name, codes, _ in grids} | {name: name for name in tabled}
    # Every quantizer stores a Conv1D as the Linear that it stands for.
    for name in codes_of:
        if is_conv1d(config, name.removesuffix(".weight")) and len(decoded[name].shape) == 2:
            decoded[name] = _transposed(decoded[name])
            packed.pop(name, None)
    config = without_quantization(config) | dict.fromkeys(("dtype", "torch_dtype"), dtype.name)
    return Decoded(config, decoded, codes_of, packed, tuple(notes), method)


def _stale_note(declared: str | None, found: str | None) -> str:
    said = f"names the quantization {declared[:80]}" if declared else "names no quantization"
    held = f"in the layout of {found}" if found else "floats"
    return f"The config {said}, and the tensors are {held}. They are read as they are."


def _model_dtype(floats: dict[str, LazyTensor], grids: list[Grid]) -> np.dtype:
    """The dtype of the scales if they are 16-bit, so that they need no rounding. Else the embedding's."""
    for grid in grids:
        if grid.scale_dtype in (BFLOAT16, np.float16):
            return grid.scale_dtype
    candidates = (tensor for tensor in floats.values() if tensor.dtype in FLOAT_DTYPES.values())
    largest = max(candidates, key=lambda tensor: tensor.size, default=None)
    return largest.dtype if largest else BFLOAT16


def _described(grid: Grid) -> str:
    if grid.group_of_column:
        return "act-order groups"
    if grid.input_factors:
        return "a scale for each input"
    if grid.code_dtype:
        return f"{grid.bits}-bit floats with these scales"
    return f"{grid.bits} bits in groups of {grid.group_size}"


def _unfit_note(method: str, what: str, names: list[str]) -> str:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return (
        f"MLX cannot store {what} ({method}), so these are dequantized: {names[0]}{more}. "
        "Quantizing them again adds a second error."
    )


def _with_plain_fp8_widened(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """A model that was only cast to 8-bit floats has no scales, and bfloat16 holds every value."""
    fp8 = {name: tensor for name, tensor in tensors.items() if tensor.dtype in FP8_DTYPES}
    if fp8 and (scale := next((name for name in tensors if name.endswith(("_scale", "_scale_inv"))), None)):
        raise InputError(f"config.json has no quantization_config to explain {scale}. Download it again.")
    return tensors | {name: tensor.cast(BFLOAT16) for name, tensor in fp8.items()}


def _transposed(stack: LazyTensor) -> LazyTensor:
    """`[..., outputs, inputs]` with its last axes swapped, as a Conv1D and gpt-oss's experts have them."""
    *outer, outputs, inputs = stack.shape

    def matrices(start: int, stop: int) -> np.ndarray:
        return stack.read_rows(start * outputs, stop * outputs).reshape(-1, outputs, inputs).swapaxes(1, 2)

    flat = LazyTensor.by_rows((*outer, outputs * inputs), stack.dtype, matrices)
    return LazyTensor((*outer, inputs, outputs), stack.dtype, flat.read_flat)
