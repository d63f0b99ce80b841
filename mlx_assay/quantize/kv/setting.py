"""How a cache is quantized, and the file in which a folder keeps its own setting."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlx_assay.checkpoint import Checkpoint, open_checkpoint
from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
from mlx_assay.checkpoint.text import check_format
from mlx_assay.errors import InputError
from mlx_assay.log import notice
from mlx_assay.quantize.width import AFFINE_BITS, AFFINE_GROUPS, DEFAULT_GROUP

PROFILE = "kv-profile.json"
PLOT = "kv-profile.png"
FORMAT = 2
FLOAT_BITS = 16
"""As a width: not quantized, whichever float type that means."""
WIDTHS = (*AFFINE_BITS, FLOAT_BITS)
_MOST_TOKENS = 2**31 - 1


@dataclass(frozen=True)
class Setting:
    keys: tuple[int, ...]
    """Bits for each layer's cache, or one width for all."""
    values: tuple[int, ...]
    group_size: int = DEFAULT_GROUP
    """The tokens that share a scale, in each channel."""
    first: int = 4
    """The opening tokens stay in floats: they draw much attention, and are unlike the rest."""
    recent: int = 16
    """So do at least this many of the newest."""
    start: int = 0
    """Nothing is quantized until the sequence is this long."""
    rotate_keys: bool = False
    """Mix the channels of keys by a Hadamard transform, which `kv profile` does where it helps."""
    dtype: str | None = None
    """Of the floats and scales. Without it, the type that the model computes in."""

    def __post_init__(self) -> None:
        for bits in (*self.keys, *self.values):
            check_width(bits)
        if not self.keys or len(self.keys) != len(self.values):
            raise InputError("keys and values need equally many widths: one, or one for each layer.")
        if type(self.group_size) is not int or self.group_size not in AFFINE_GROUPS:
            raise InputError(f"group_size cannot be {self.group_size!r}. Choose 32, 64 or 128.")
        for name in ("first", "recent", "start"):
            if type(count := getattr(self, name)) is not int or not 0 <= count <= _MOST_TOKENS:
                raise InputError(f"{name} cannot be {count!r}. Give a number of tokens.")
        if type(self.rotate_keys) is not bool:
            raise InputError(f"rotate_keys cannot be {self.rotate_keys!r}. Give true or false.")
        if self.dtype not in (None, *FLOAT_DTYPES):
            raise InputError(f"dtype cannot be {self.dtype!r}. Choose {', '.join(FLOAT_DTYPES)}.")

    @classmethod
    def parse(cls, fields: Any) -> "Setting":
        """From JSON, where a single width needs no list."""
        try:
            widths = {side: fields[side] for side in ("keys", "values")}
            layers = max((len(bits) for bits in widths.values() if isinstance(bits, list | tuple)), default=1)
            listed = {
                side: tuple(bits) if isinstance(bits, list | tuple) else (bits,) * layers
                for side, bits in widths.items()
            }
            return cls(**(fields | listed))
        except (TypeError, KeyError) as error:
            names = ", ".join(cls.__dataclass_fields__)
            raise InputError(f"A setting needs keys and values, and its only fields are {names}.") from error

    @property
    def is_floats(self) -> bool:
        return set(self.keys + self.values) == {FLOAT_BITS}

    def packs_within(self, window: int | None) -> bool:
        """Whether any token is quantized before it leaves such a window."""
        return not self.is_floats and (not window or window > self.recent + self.group_size)

    def of_layer(self, layer: int) -> "Setting":
        if len(self.keys) == 1:
            return self
        return replace(self, keys=(self.keys[layer],), values=(self.values[layer],))

    def __str__(self) -> str:
        def spread(widths: tuple[int, ...]) -> str:
            return str(widths[0]) if min(widths) == max(widths) else f"{min(widths)} to {max(widths)}"

        return f"keys at {spread(self.keys)} bits, values at {spread(self.values)}"


def check_width(bits: Any) -> None:
    if type(bits) is not int or bits not in WIDTHS:
        raise InputError(f"A KV cache cannot have {bits!r} bits. Choose 2, 3, 4, 5, 6, 8, or 16 for floats.")


IN_FLOATS = Setting((FLOAT_BITS,), (FLOAT_BITS,))


def setting_for(folder: str | Path | Checkpoint, bits: int | None = None) -> Setting | None:
    """That many bits throughout or, without `bits`, what `kv profile` stored. None means floats."""
    checkpoint = folder if isinstance(folder, Checkpoint) else open_checkpoint(folder)
    if bits is not None:
        setting = Setting((bits,), (bits,))
    elif PROFILE in checkpoint.source.files:
        setting = _stored_setting(checkpoint)
    else:
        return None
    if setting.is_floats:
        return None
    # A CPU computes in float32, and its cache should be no larger for that.
    return replace(setting, dtype=setting.dtype or float_dtype(checkpoint))


def float_dtype(checkpoint: Checkpoint) -> str:
    """The type of most of a folder's floats, which is the type of its cache in any stock runtime."""
    counts: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        counts[tensor.dtype.name] += tensor.size
    return max(FLOAT_DTYPES, key=counts.__getitem__)


def _stored_setting(checkpoint: Checkpoint) -> Setting:
    name, profile = f"{checkpoint.source.id}/{PROFILE}", checkpoint.json(PROFILE)
    check_format(profile.get("format"), FORMAT, name)
    if profile.get("format") == 1 and "kl" in profile:
        notice(
            f"Note: {name} was measured on one text only. `mlx-assay kv profile` now confirms it on others."
        )
    try:
        return Setting.parse(profile.get("setting"))
    except InputError as error:
        raise InputError(f"In {name}: {error} Mend it, or run `mlx-assay kv profile` again.") from error
