"""bitsandbytes' layouts: NF4 and FP4 (Dettmers et al., 2023, arXiv:2305.14314) and LLM.int8().

A 4-bit weight is one flat run of codes, two to a byte and the first in the high half. Each code indexes a
table, and each block of codes has a scale. Double quantization stores those scales likewise, in 8 bits.
"""

import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from mlx_assay.checkpoint.quantized.grid import UINT8, Grid, Undecoded, as_bytes, require_fit
from mlx_assay.checkpoint.tensor import FLOAT_DTYPES, LazyTensor
from mlx_assay.checkpoint.text import Config, parse_object
from mlx_assay.errors import InputError

STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
_MAX_STATE_BYTES = 4096
_HUB_REQUESTS = 8
_STEP = 1 << 18
_FLOAT32 = np.dtype("float32")


def int8_grids(stored: Undecoded, settings: Config) -> Iterator[tuple[str, str, Grid]]:
    """Each weight's name, the name of its codes, and its grid. `SCB` is each row's largest magnitude."""
    for module in [name.removesuffix(".SCB") for name in stored.tensors if name.endswith(".SCB")]:
        yield f"{module}.weight", f"{module}.weight", _int8_grid(stored, module)


def _int8_grid(stored: Undecoded, module: str) -> Grid:
    codes, largest = stored.take(f"{module}.weight"), stored.take(f"{module}.SCB")
    is_matrix = len(codes.shape) == 2 and codes.size and codes.dtype == np.int8
    require_fit(is_matrix and largest.is_float and largest.shape == codes.shape[:1], module)
    order = stored.tensors.pop(f"{module}.weight_format", None)

    def require_rows() -> None:
        if order and order.read().any():
            raise InputError(
                f"{module} is stored in a GPU's tile order, which bitsandbytes itself no longer reads. "
                "Convert the float model instead."
            )

    return Grid(
        codes.shape,
        8,
        lambda start, stop: as_bytes(codes.read_rows(start, stop)) ^ np.uint8(128),
        lambda start, stop: largest.read_flat(start, stop).astype(_FLOAT32)[:, None] * np.float32(1 / 127),
        _FLOAT32,
        codes.shape[1],
        lambda start, stop: np.full((stop - start, 1), 128, np.int16),
    ).checked(require_rows)


def four_bit_weights(stored: Undecoded) -> dict[str, LazyTensor]:
    """Take each 4-bit weight's tensors. Its shape is in one of them, so a few bytes of each are read."""
    states = {
        match[1]: stored.take(match[0]) for match in map(STATE.fullmatch, list(stored.tensors)) if match
    }
    with ThreadPoolExecutor(_HUB_REQUESTS) as pool:
        settings = list(pool.map(_settings, states, states.values()))
    return {name: _four_bits(stored, name, state) for name, state in zip(states, settings, strict=True)}


def _settings(name: str, state: LazyTensor) -> Config:
    require_fit(state.dtype == UINT8 and 0 < state.size <= _MAX_STATE_BYTES, name)
    text = state.peek(0, state.size).tobytes().decode(errors="replace")
    return parse_object(text, f"The quant_state of {name}", "Download the model again.")


def _four_bits(stored: Undecoded, name: str, state: Config) -> LazyTensor:
    shape, dtype = state.get("shape"), FLOAT_DTYPES.get(str(state.get("dtype")))
    require_fit(dtype and isinstance(shape, list) and 1 < len(shape) < 4 and all(map(_is_size, shape)), name)
    assert dtype and shape
    words, size = stored.take(name), math.prod(shape)
    # For FSDP, the same bytes may be stored as floats.
    require_fit(words.nbytes == -(-size // 2), name)
    width = words.dtype.itemsize

    def read_codes(start: int, stop: int) -> np.ndarray:
        first = start // (2 * width)
        pairs = as_bytes(words.read_flat(first, -(-stop // (2 * width))))
        codes = np.stack([pairs >> 4, pairs & 15], axis=1).reshape(-1)
        return codes[start - 2 * width * first :][: stop - start]

    scales = stored.take(f"{name}.absmax")
    if "nested_blocksize" in state:
        table, factors = (stored.take(f"{name}.nested_{key}") for key in ("quant_map", "absmax"))
        offset: Any = state.get("nested_offset")
        require_fit(scales.dtype == UINT8 and type(offset) in (int, float) and abs(offset) < 1e30, name)
        nested = _blockwise(name, scales, table, factors, state["nested_blocksize"], levels=256)
        scales = LazyTensor(
            nested.shape, _FLOAT32, lambda *span: nested.read_flat(*span) + np.float32(offset)
        )
    codes = LazyTensor(tuple(shape), UINT8, read_codes)
    values = _blockwise(
        name, codes, stored.take(f"{name}.quant_map"), scales, state.get("blocksize"), levels=16
    )
    return values.cast(dtype)


def _blockwise(
    name: str, codes: LazyTensor, table: LazyTensor, scales: LazyTensor, block: Any, *, levels: int
) -> LazyTensor:
    """`table[code] · scale` in float32, with one scale for each `block` codes."""
    require_fit(_is_size(block) and scales.is_float and scales.size == -(-codes.size // block), name)
    require_fit(table.is_float and table.size == levels, name)

    def read(start: int, stop: int) -> np.ndarray:
        values, entries = np.empty(stop - start, _FLOAT32), table.read_flat(0, levels).astype(_FLOAT32)
        for first in range(start, stop, _STEP):
            last = min(first + _STEP, stop)
            blocks = range(first // block, -(-last // block))
            ends = np.clip(np.arange(blocks.start, blocks.stop + 1) * block, first, last)
            factors = np.repeat(scales.read_flat(blocks.start, blocks.stop).astype(_FLOAT32), np.diff(ends))
            # NaN and overflow are refused where the weights are written, with the tensor's name.
            with np.errstate(all="ignore"):
                values[first - start : last - start] = entries[codes.read_flat(first, last)] * factors
        return values

    return LazyTensor(codes.shape, _FLOAT32, read)


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**31
