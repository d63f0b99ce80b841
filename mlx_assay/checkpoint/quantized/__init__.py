"""Checkpoints that another tool quantized, as float tensors that are decoded when they are read."""

from typing import NamedTuple

import numpy as np

from mlx_assay.checkpoint.quantized.gptq import awq_grids, gptq_grids
from mlx_assay.checkpoint.quantized.grid import Grid, Packed, Undecoded
from mlx_assay.checkpoint.quantized.scaled import ACTIVATION_SCALE, FP8_DTYPES, mxfp4_grids, scaled_grids
from mlx_assay.checkpoint.source import Source
from mlx_assay.checkpoint.tensor import BFLOAT16, FLOAT_DTYPES, LazyTensor
from mlx_assay.checkpoint.text import Config, read_json
from mlx_assay.errors import InputError

__all__ = ["Packed", "decode", "quantization_settings", "without_quantization"]

_LAYOUTS = {"gptq": gptq_grids, "awq": awq_grids, "mxfp4": mxfp4_grids}
_LAYOUTS |= dict.fromkeys(("fp8", "fbgemm_fp8", "mxfp8", "compressed-tensors", "modelopt"), scaled_grids)
# Older exports keep their settings in a file of their own.
_SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_SETTINGS_KEYS = ("quantization_config", "compression_config", "quantization")


class Decoded(NamedTuple):
    config: Config
    tensors: dict[str, LazyTensor]
    codes_of: dict[str, str]
    """For each decoded tensor, the name of the stored tensor that holds its codes."""
    packed: dict[str, Packed]
    notes: tuple[str, ...] = ()
    method: str | None = None


def without_quantization(config: Config) -> Config:
    plain = {key: value for key, value in config.items() if key not in _SETTINGS_KEYS}
    if isinstance(text := config.get("text_config"), dict):
        plain["text_config"] = without_quantization(text)
    return plain


def decode(source: Source, config: Config, tensors: dict[str, LazyTensor]) -> Decoded:
    settings = quantization_settings(source, config)
    method = str(settings.get("quant_method")).lower()
    # mlx-lm's BitNet has layers of its own for these weights.
    if not settings or method == config.get("model_type") == "bitnet":
        return Decoded(config, _with_plain_fp8_widened(tensors), {}, {})
    if method not in _LAYOUTS:
        raise InputError(
            f"config.json has the quant_method {method}, and only {', '.join(_LAYOUTS)} are supported. "
            "Convert the float model instead."
        )
    stored = Undecoded(tensors)
    grids = list(_LAYOUTS[method](stored, settings | {"quant_method": method}))
    decoded = {name: tensor for name, tensor in stored.tensors.items() if not ACTIVATION_SCALE.search(name)}
    notes = ["The scales for activations and the cache are left out: MLX runs both in floats."]
    notes = notes if len(decoded) < len(stored.tensors) else []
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
        notes.append(_unfit_note(method, unfit))
    config = without_quantization(config) | dict.fromkeys(("dtype", "torch_dtype"), dtype.name)
    codes_of = {name: codes for name, codes, _ in grids}
    return Decoded(config, decoded, codes_of, packed, tuple(notes), method)


def quantization_settings(source: Source, config: Config) -> Config:
    for section in (config, config.get("text_config")):
        for key in _SETTINGS_KEYS:
            if isinstance(section, dict) and (settings := section.get(key)):
                if not isinstance(settings, dict):
                    raise InputError(f"{key} in config.json must be a JSON object. Download it again.")
                # ModelOpt names its algorithm, and not always itself.
                return ({"quant_method": "modelopt"} if "quant_algo" in settings else {}) | settings
    for name, method in _SETTINGS_FILES.items():
        if name in source.files:
            return {"quant_method": method} | read_json(source.path(name))
    return {}


def _model_dtype(floats: dict[str, LazyTensor], grids: list[Grid]) -> np.dtype:
    """The dtype of the scales if they are 16-bit, so that they need no rounding. Else the embedding's."""
    for grid in grids:
        if grid.scale_dtype in (BFLOAT16, np.float16):
            return grid.scale_dtype
    candidates = (tensor for tensor in floats.values() if tensor.dtype in FLOAT_DTYPES.values())
    largest = max(candidates, key=lambda tensor: tensor.size, default=None)
    return largest.dtype if largest else BFLOAT16


def _unfit_note(method: str, unfit: list[tuple[str, Grid]]) -> str:
    name, grid = unfit[0]
    if grid.group_of_column:
        what = "act-order groups"
    elif grid.input_factors:
        what = "a scale for each input"
    elif grid.code_dtype:
        what = f"{grid.bits}-bit floats with these scales"
    else:
        what = f"{grid.bits} bits in groups of {grid.group_size}"
    more = f" and {len(unfit) - 1} more" if len(unfit) > 1 else ""
    return (
        f"MLX cannot store {what} ({method}), so these are dequantized: {name}{more}. "
        "Quantizing them again adds a second error."
    )


def _with_plain_fp8_widened(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """A model that was only cast to 8-bit floats has no scales, and bfloat16 holds every value."""

    def widened(tensor: LazyTensor) -> LazyTensor:
        return LazyTensor(tensor.shape, BFLOAT16, lambda *span: tensor.read_flat(*span).astype(BFLOAT16))

    fp8 = {name: tensor for name, tensor in tensors.items() if tensor.dtype in FP8_DTYPES}
    if fp8 and (scale := next((name for name in tensors if name.endswith(("_scale", "_scale_inv"))), None)):
        raise InputError(f"config.json has no quantization_config to explain {scale}. Download it again.")
    return tensors | {name: widened(tensor) for name, tensor in fp8.items()}


def _transposed(stack: LazyTensor) -> LazyTensor:
    """`[experts, outputs, inputs]` as transformers holds gpt-oss's floats: `[experts, inputs, outputs]`."""
    experts, outputs, inputs = stack.shape

    def matrices(start: int, stop: int) -> np.ndarray:
        return stack.read_rows(start * outputs, stop * outputs).reshape(-1, outputs, inputs).swapaxes(1, 2)

    flat = LazyTensor.by_rows((experts, outputs * inputs), stack.dtype, matrices)
    return LazyTensor((experts, inputs, outputs), stack.dtype, flat.read_flat)
