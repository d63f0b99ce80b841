"""Layouts that keep a weight's rows, with scales beside them: FP8, FP4 and compressed-tensors."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from mlx_assay.checkpoint.quantized.gptq import with_order
from mlx_assay.checkpoint.quantized.grid import (
    E8M0,
    UINT8,
    Grid,
    Rows,
    Undecoded,
    as_bytes,
    require_fit,
    unpack,
)
from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.checkpoint.text import Config
from mlx_assay.errors import InputError

FP8_DTYPES = (np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2))
_FP4 = np.dtype(ml_dtypes.float4_e2m1fn)
_FORMATS = r"dense|mixed-precision|(int|float|naive|pack|mxfp8|(nv|mx)fp4-pack)-quantized"
# MLX runs activations and the cache in floats, and so has no use for their scales.
ACTIVATION_SCALE = re.compile(
    r"[._]((input|output|activation)(_global)?_(scale(_ub|_inv)?|zero_point))$"
    r"|(attn|attention|_proj)\.(q|k|v|kv|prob)_(scale|zero_point)$|\.(k_proj\.k|v_proj\.v)_bias$"
)
# Integers that are packed across rows, and a low-rank part that runs beside the weight.
_OTHER_MODELOPT_ALGORITHMS = ("W4A16_AWQ", "W4A8_AWQ", "NVFP4_SVD")
# ModelOpt's config does not give its FP8 blocks.
_MODELOPT_BLOCK = [128, 128]


def scaled_grids(stored: Undecoded, settings: Config) -> Iterator[tuple[str, str, Grid]]:
    """Each weight's name, the name of its codes, and its grid."""
    schemes = _weight_schemes(settings)
    blocks = [settings.get("weight_block_size")]
    blocks += [scheme.get("block_structure") or [1, scheme.get("group_size")] for scheme in schemes]
    if settings.get("quant_method") == "modelopt":
        _require_plain_modelopt(stored, settings)
        blocks.append(_MODELOPT_BLOCK)
    for codes_name, codes in list(stored.tensors.items()):
        name = codes_name.removesuffix("_packed")
        candidates = (f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('weight')}scale")
        scale_name = next((found for found in candidates if found in stored.tensors), None)
        is_coded = name != codes_name or codes.dtype in (*FP8_DTYPES, np.int8, UINT8)
        if codes_name not in stored.tensors or not (is_coded and scale_name):
            continue
        del stored.tensors[codes_name]
        scales = stored.take(scale_name)
        require_fit(len(codes.shape) > 1 and codes.size and scales.size, codes_name)
        # ModelOpt keeps the axes that it reduced: `[row blocks, 1, column blocks, 1]`.
        if len(codes.shape) == 2 and len(scales.shape) == 4 and scales.shape[1::2] == (1, 1):
            scales = LazyTensor(scales.shape[::2], scales.dtype, scales.read_flat)
        if codes.dtype == np.int32:
            grid = _packed_integers(stored, name, codes, scales, schemes, blocks)
        elif codes.dtype == np.int8 and settings.get("quant_method") in ("compressed-tensors", "modelopt"):
            grid = _byte_integers(stored, name, codes, scales, blocks)
        else:
            grid = _small_floats(stored, name, codes, scales, blocks)
        if order := stored.tensors.pop(f"{name}_g_idx", None):
            grid = with_order(grid, order, f"{name}_g_idx", scattered=True)
        if (smoothing := f"{name.removesuffix('weight')}pre_quant_scale") in stored.tensors:
            grid = grid.with_input_scales(stored.take(smoothing), smoothing, divides=False)
        yield name, codes_name, grid


def _require_plain_modelopt(stored: Undecoded, settings: Config) -> None:
    way_out = "Convert the float model instead."
    # The algorithm is named at the top, under `quantization`, or for each layer.
    text = json.dumps(settings)
    for algorithm in _OTHER_MODELOPT_ALGORITHMS:
        if f'"quant_algo": "{algorithm}"' in text:
            raise InputError(f"ModelOpt's {algorithm} is not supported. {way_out}")
    if any(name.endswith("_proj_weight_scale") for name in stored.tensors):
        raise InputError(f"ModelOpt's stacked experts are not supported. {way_out}")


def mxfp4_grids(stored: Undecoded, settings: Config) -> Iterator[tuple[str, str, Grid]]:
    """gpt-oss's experts: blocks `[experts, outputs, groups, 16 bytes]`."""
    for codes_name in [name for name in stored.tensors if name.endswith("_blocks")]:
        name = codes_name.removesuffix("_blocks")
        codes, scales = stored.take(codes_name), stored.take(f"{name}_scales")
        fits = len(scales.shape) == 3 and codes.shape == (*scales.shape, 16) and codes.size
        require_fit(fits and codes.dtype == scales.dtype == UINT8, codes_name)
        rows = LazyTensor((*scales.shape[:2], scales.shape[2] * 16), UINT8, codes.read_flat)
        yield name, codes_name, _small_floats(stored, name, rows, scales, [])


def _weight_schemes(settings: Config) -> list[Config]:
    """compressed-tensors' settings for weights. What changes the model's arithmetic is refused."""
    groups = settings.get("config_groups")
    groups = (
        [group for group in groups.values() if isinstance(group, dict)] if isinstance(groups, dict) else []
    )
    way_out = "Convert the float model instead."
    if settings.get("transform_config"):
        raise InputError(f"This checkpoint needs transforms at run time (transform_config). {way_out}")
    if settings.get("quant_method") == "compressed-tensors":
        for section in (settings, settings.get("sparsity_config"), *groups):
            layout = isinstance(section, dict) and section.get("format")
            if layout and not re.fullmatch(_FORMATS, str(layout)):
                raise InputError(f"compressed-tensors' {layout} format is not supported. {way_out}")
    return [group["weights"] for group in groups if isinstance(group.get("weights"), dict)]


def _by_block(values: LazyTensor, shape: tuple[int, ...], blocks: list[Any], name: str) -> tuple[Rows, int]:
    """One value a tensor, channel, group or block, as a row for each of the weight's; and the group size."""
    given = values.shape
    if values.size == 1:
        given = (1,) * len(shape)
    elif given in (shape[:-1], shape[:-2]):
        given += (1,) * (len(shape) - len(given))
    require_fit(len(given) == len(shape) and (values.size == 1 or given[:-2] == shape[:-2]), name)
    rows, columns = shape[-2:]

    def fits(block: Any) -> bool:
        match block:
            case [int(height), int(width)] if height > 0 and width > 0:
                return (-(-rows // height), -(-columns // width)) == given[-2:]
        return False

    # The config's block comes first: where the last one is cut short, dividing gives a wrong size.
    block = next(filter(fits, blocks), None)
    require_fit(block or not (rows % given[-2] or columns % given[-1]), name)
    height, width = map(min, block or (rows // given[-2], columns // given[-1]), (rows, columns))
    table = LazyTensor(given, values.dtype, values.read_flat)

    def read(start: int, stop: int) -> np.ndarray:
        matrix, row = np.divmod(np.arange(start, stop), rows)
        index = (matrix * given[-2] if values.size > 1 else 0) + row // height
        return table.read_rows(int(index[0]), int(index[-1]) + 1)[index - index[0]]

    return read, width


def _grid(
    name: str, shape: tuple[int, ...], bits: int, codes: LazyTensor, scales: LazyTensor, blocks: list[Any]
) -> Grid:
    dtype = E8M0 if scales.dtype == UINT8 else scales.dtype
    require_fit(scales.is_float or dtype in (E8M0, *FP8_DTYPES), name)
    rows, group_size = _by_block(scales, shape, blocks, name)
    return Grid(
        shape,
        bits,
        lambda start, stop: as_bytes(codes.read_rows(start, stop)),
        lambda start, stop: rows(start, stop).view(dtype),
        dtype,
        group_size,
    )


def _small_floats(
    stored: Undecoded, name: str, codes: LazyTensor, scales: LazyTensor, blocks: list[Any]
) -> Grid:
    if codes.dtype in FP8_DTYPES:
        return replace(_grid(name, codes.shape, 8, codes, scales, blocks), code_dtype=codes.dtype)
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    grid = replace(_grid(name, shape, 4, codes, scales, []), code_dtype=_FP4)
    require_fit(codes.dtype in (UINT8, np.int8) and grid.group_size in (16, 32), name)
    if grid.scale_dtype not in FP8_DTYPES:
        return grid
    # NVFP4 has a second scale for the whole tensor. compressed-tensors divides by it, ModelOpt multiplies.
    divides = f"{name}_scale_2" not in stored.tensors
    overall = stored.take(f"{name}_global_scale" if divides else f"{name}_scale_2")
    require_fit(overall.size == 1 and overall.is_float, name)
    combine = np.divide if divides else np.multiply
    return replace(
        grid,
        scales=lambda *rows: combine(grid.scales(*rows), overall.read().item(), dtype=np.float32),
        scale_dtype=np.dtype("float32"),
    )


def _with_zeros(grid: Grid, zeros: LazyTensor | None, offset: int, blocks: list[Any], name: str) -> Grid:
    """Signed codes are stored `offset` higher. `zeros` are signed, and absent where the grid is symmetric."""
    if zeros is None:
        groups = -(-grid.shape[-1] // grid.group_size)
        return replace(grid, zeros=lambda start, stop: np.full((stop - start, groups), offset, np.int16))
    rows, group_size = _by_block(zeros, grid.shape, blocks, name)
    require_fit(group_size == grid.group_size and zeros.dtype == np.int8, name)
    return replace(grid, zeros=lambda start, stop: rows(start, stop).astype(np.int16) + offset)


def _byte_integers(
    stored: Undecoded, name: str, codes: LazyTensor, scales: LazyTensor, blocks: list[Any]
) -> Grid:
    signed = _grid(name, codes.shape, 8, codes, scales, blocks)
    grid = replace(signed, words=lambda start, stop: signed.words(start, stop) ^ np.uint8(128))
    return _with_zeros(grid, stored.tensors.pop(f"{name}_zero_point", None), 128, blocks, name)


def _packed_integers(
    stored: Undecoded,
    name: str,
    codes: LazyTensor,
    scales: LazyTensor,
    schemes: list[Config],
    blocks: list[Any],
) -> Grid:
    true_shape = stored.take(f"{name}_shape")
    require_fit(true_shape.shape == (len(codes.shape),) and true_shape.dtype.kind == "i", f"{name}_shape")
    *outer, words = codes.shape
    widths = [bits for bits in range(1, 9) if any(scheme.get("num_bits") == bits for scheme in schemes)]
    # Reading the stored shape may take a request, so it is left for the rows that the config cannot settle.
    if len(widths) == 1 and words % widths[0] == 0:
        inputs = words * 32 // widths[0]
    else:
        inputs = int(true_shape.peek(0, true_shape.size)[-1])
    bits = next((bits for bits in widths if -(-inputs * bits // 32) == words), 0)
    require_fit(bits, name)
    shape = (*outer, inputs)
    zeros = stored.tensors.pop(f"{name}_zero_point", None)
    if zeros and zeros.dtype == np.int32:
        zeros = _unpacked_zeros(zeros, scales.shape, bits, name)
    grid = _with_zeros(_grid(name, shape, bits, codes, scales, blocks), zeros, 1 << bits - 1, blocks, name)
    return grid.checked(lambda: require_fit(tuple(true_shape.read()) == shape, name))


def _unpacked_zeros(packed: LazyTensor, shape: tuple[int, ...], bits: int, name: str) -> LazyTensor:
    """Zeros are packed down the rows, where codes are packed along them."""
    require_fit(len(shape) > 1 and packed.shape == (*shape[:-2], -(-shape[-2] * bits // 32), shape[-1]), name)

    def rows(start: int, stop: int) -> np.ndarray:
        columns = unpack(as_bytes(packed.read().swapaxes(-1, -2)).reshape(-1, packed.shape[-2] * 4), bits)
        zeros = columns[:, : shape[-2]].reshape(-1, shape[-1], shape[-2]).swapaxes(1, 2)
        return zeros.reshape(-1, shape[-1])[start:stop].astype(np.int16) - (1 << bits - 1)

    return LazyTensor.by_rows(shape, np.dtype("int8"), rows)
