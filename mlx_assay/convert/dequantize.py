"""An MLX folder as a source: its quantized weights as floats that are decoded when they are read."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config, LazyTensor
from mlx_assay.checkpoint.quantized import Packed, without_quantization
from mlx_assay.checkpoint.tensor import BFLOAT16, FLOAT_DTYPES
from mlx_assay.errors import InputError
from mlx_assay.models.arrays import mlx_dtype, to_mlx, to_numpy
from mlx_assay.quantize.width import AFFINE_BITS, AFFINE_GROUPS, FLOAT_MODES, Width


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
    """The shapes give bits × group size. Tools list not every module, so the config settles only a doubt."""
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
