"""GPTQ, as AutoGPTQ and GPTQModel save it, and AWQ's GEMM layout. Both store `[inputs, outputs]`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from mlx_assay.checkpoint.quantized.grid import UINT32, Grid, Undecoded, as_bytes, require_fit, unpack
from mlx_assay.checkpoint.tensor import LazyTensor
from mlx_assay.checkpoint.text import Config
from mlx_assay.errors import InputError

# Where in an AWQ word each of its eight outputs lies.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_MLP_OUTPUTS = ("c_proj", "dense_4h_to_h", "down_proj", "fc_out")


def gptq_grids(stored: Undecoded, settings: Config) -> Iterator[tuple[str, str, Grid]]:
    """Each weight's name, the name of its codes, and its grid."""
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise _other_layout("GPTQ", "marlin" if settings.get("is_marlin_format") else layout)
    for module in _modules(stored):
        yield f"{module}.weight", f"{module}.qweight", _gptq_grid(stored, module, settings, layout)


def awq_grids(stored: Undecoded, settings: Config) -> Iterator[tuple[str, str, Grid]]:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if layout != "gemm" or settings.get("backend") == "llm-awq":
        raise _other_layout("AWQ", layout if layout != "gemm" else "llm-awq")
    for module in _modules(stored):
        grid, (mlp, _, name) = _awq_grid(stored, module), module.rpartition(".")
        # Where an MLP has no gate to take AWQ's scales, AutoAWQ divides the activation by them at run time.
        for scales in (f"{mlp}.act.scales", f"{mlp}.gelu_impl.scales") if name in _MLP_OUTPUTS else ():
            if scales in stored.tensors:
                grid = grid.with_input_scales(stored.take(scales), scales, divides=True)
        yield f"{module}.weight", f"{module}.qweight", grid


def _other_layout(method: str, layout: str) -> InputError:
    return InputError(f"{method}'s {layout} layout is not supported. Convert the float model instead.")


def _modules(stored: Undecoded) -> list[str]:
    return [name.removesuffix(".qweight") for name in stored.tensors if name.endswith(".qweight")]


def _take_parts(stored: Undecoded, module: str) -> list[LazyTensor]:
    codes, zeros, scales = parts = [stored.take(f"{module}.{key}") for key in ("qweight", "qzeros", "scales")]
    are_matrices = all(len(part.shape) == 2 and part.size for part in parts)
    are_words = codes.dtype == zeros.dtype == np.int32
    require_fit(are_matrices and are_words and scales.is_float and zeros.shape[0] == scales.shape[0], module)
    return parts


def _gptq_grid(stored: Undecoded, module: str, settings: Config, layout: str) -> Grid:
    codes, zeros, scales = _take_parts(stored, module)
    groups, outputs = scales.shape
    # A config may give some modules other bits, by patterns. The shapes tell the same.
    bits, left_over = divmod(zeros.shape[1] * 32, outputs)
    require_fit(bits in (2, 3, 4, 8) and not left_over and codes.shape[1] == outputs, module)
    inputs, size = codes.shape[0] * 32 // bits, settings.get("group_size")
    if not (isinstance(size, int) and 0 < size <= inputs and -(-inputs // size) == groups):
        size = inputs // groups
        require_fit(size * groups == inputs, module)

    def zero_rows(start: int, stop: int) -> np.ndarray:
        words = zeros.read().view(UINT32)
        # The first layout stores each zero less one. GPTQModel subtracts from whole words, so a zero of 0
        # borrows from its neighbour, and only adding to whole words undoes that.
        by_word = layout == "gptq" and bits != 3
        values = unpack(as_bytes(words + np.uint32(by_word * 0xFFFFFFFF // ((1 << bits) - 1))), bits)
        return ((values + 1) % 8 if layout == "gptq" and bits == 3 else values)[:, start:stop].T

    grid = Grid(
        (outputs, inputs),
        bits,
        lambda start, stop: as_bytes(codes.read()[:, start:stop].T),
        lambda start, stop: scales.read()[:, start:stop].T,
        scales.dtype,
        size,
        zero_rows,
    )
    if (order := stored.tensors.pop(f"{module}.g_idx", None)) is None:
        require_fit(groups == 1 or not _scatters(settings), f"{module}.g_idx")
        return grid
    return with_order(grid, order, f"{module}.g_idx", scattered=groups > 1 and _scatters(settings))


def _scatters(settings: Config) -> bool:
    return bool(settings.get("desc_act")) and not settings.get("static_groups")


def with_order(grid: Grid, order: LazyTensor, name: str, *, scattered: bool) -> Grid:
    """Add each column's group (`g_idx`). Planning reads no weights, so `scattered` comes from the config."""
    columns = grid.shape[-1]
    require_fit(order.shape == (columns,) and order.dtype.kind == "i", name)

    def read(start: int, stop: int) -> np.ndarray:
        groups = order.read_flat(start, stop)
        require_fit(((groups >= 0) & (groups * grid.group_size < columns)).all(), name)
        return groups

    if scattered:
        return replace(grid, group_of_column=LazyTensor(order.shape, order.dtype, read))
    return grid.checked(partial(_require_in_order, order, grid.group_size, name))


def _require_in_order(order: LazyTensor, group_size: int, name: str) -> None:
    if not np.array_equal(order.read(), np.arange(order.size) // group_size):
        raise InputError(f'{name} has act-order, and the config denies it. Set "desc_act": true there.')


def _awq_grid(stored: Undecoded, module: str) -> Grid:
    codes, zeros, scales = _take_parts(stored, module)
    (inputs, words), (groups, outputs) = codes.shape, scales.shape
    require_fit(words * 8 == zeros.shape[1] * 8 == outputs and inputs % (2 * groups) == 0, module)

    def by_output(packed: LazyTensor, start: int, stop: int) -> np.ndarray:
        first = start // 8
        nibbles = unpack(as_bytes(packed.read()[:, first : -(-stop // 8)].T), 4)
        outputs_first = nibbles.reshape(len(nibbles), -1, 8).transpose(0, 2, 1)[:, _AWQ_NIBBLES]
        return outputs_first.reshape(-1, packed.shape[0])[start - 8 * first : stop - 8 * first]

    def word_rows(start: int, stop: int) -> np.ndarray:
        nibbles = by_output(codes, start, stop)
        return as_bytes(nibbles[:, ::2] | nibbles[:, 1::2] << 4)

    return Grid(
        (outputs, inputs),
        4,
        word_rows,
        lambda start, stop: scales.read()[:, start:stop].T,
        scales.dtype,
        inputs // groups,
        partial(by_output, zeros),
    )
