"""The options of a conversion, with `--rule` and mlx-lm's mixed presets, which set some modules' widths."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import get_args

from mlx_assay.checkpoint.config import is_length
from mlx_assay.checkpoint.tensor import FLOAT_DTYPES
from mlx_assay.convert.plan import PlannedTensor
from mlx_assay.disk import user_path
from mlx_assay.errors import InputError
from mlx_assay.models.family import Role, block_number
from mlx_assay.quantize.width import DEFAULT_GROUP, FLOAT_MODES, Width
from mlx_assay.runtimes.memory import parse_memory
from mlx_assay.units import parse_size

PRESETS = {"mixed_2_6": (2, 6), "mixed_3_4": (3, 4), "mixed_3_6": (3, 6), "mixed_4_6": (4, 6)}

METHODS = ("rtn", "calibrated")
EFFORTS = ("low", "normal", "high")
NO_ADAPTER = "none"
WHOLE_CONTEXT = "max"
SIZES = ("bits", "bpw", "max_size", "fit", "preset")
_ROUNDING = (*SIZES, "group_size", "mode", "method", "effort", "calibration", "experts_only", "rules")


def flag_of(option: str) -> str:
    return "--" + {"rules": "rule", "preset": "quant-predicate"}.get(option, option.replace("_", "-"))


@dataclass(frozen=True)
class Rule:
    glob: str
    width: Width | None

    def select(self, tensors: Sequence[PlannedTensor]) -> list[PlannedTensor]:
        """The weights that this rule sets. It reaches routers only if it matches nothing else."""
        matched = [tensor for tensor in tensors if self._matches(tensor)]
        if not matched:
            examples = ", ".join(tensor.module for tensor in tensors[1:3])
            raise InputError(f"--rule {self.glob!r} matches no module. They have names such as {examples}.")
        return [tensor for tensor in matched if tensor.role != "router"] or matched

    def _matches(self, tensor: PlannedTensor) -> bool:
        word = self.glob.strip("*.").removesuffix("s")
        if word in get_args(Role) and word == tensor.role:
            return True
        # A glob may name a module, a parent of it, or the source's tensor, and may leave out the start.
        globs = (self.glob, f"*.{self.glob}", f"{self.glob}.*", f"*.{self.glob}.*")
        names = (tensor.module, tensor.name, *tensor.sources[:1])
        return any(fnmatchcase(name.lower(), glob) for name in names for glob in globs)


def parse_rule(text: str, group_size: int) -> Rule:
    glob, _, value = "".join(text.lower().split()).rpartition("=")
    if glob and value == "float":
        return Rule(glob, None)
    if glob and value in FLOAT_MODES:
        return Rule(glob, Width(*FLOAT_MODES[value], value))
    if glob and (match := re.fullmatch(r"(\d{1,4})(?:/(\d{1,4}))?", value)):
        return Rule(glob, Width(int(match[1]), int(match[2] or group_size)))
    raise InputError(f"--rule {text!r} is not GLOB=BITS, GLOB=BITS/GROUP or GLOB=float. Try '*down_proj=6'.")


def parse_context(context: int | str) -> int | str:
    """`4096`, `4,096` and `4k` are the same, as in the names of models."""
    text = str(context).strip().lower()
    if text == WHOLE_CONTEXT:
        return text
    typed = re.fullmatch(r"(\d{1,12}|\d{1,3}(?:,\d{3}){1,3})\s*(k)?", text)
    if typed and is_length(tokens := int(typed[1].replace(",", "")) * (1024 if typed[2] else 1)):
        return tokens
    raise InputError(f"--context cannot be {text[:40]!r}. Give tokens, such as 4096 or 32k, or max.")


def preset_bits(preset: str, module: str, layers: int) -> int:
    """More bits for the head, and for the value and down projections of the outer and every third layer."""
    low, high = PRESETS[preset]
    layer = block_number(module) or 0
    favoured = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    wide = "lm_head" in module or (favoured and re.search(r"(v|v_a|v_b|down)_proj", module))
    return high if wide else low


@dataclass(frozen=True, kw_only=True)
class Options:
    """One field for each flag of `mlx-assay convert`."""

    dtype: str | None = None
    bits: int | None = None
    group_size: int | None = None
    mode: str = "affine"
    method: str = "rtn"
    effort: str | None = None
    """How long calibration works. It implies that method, which alone means `normal`."""
    calibration: str | Path | None = None
    bpw: float | None = None
    max_size: int | str | None = None
    """Bytes, or a size such as `2GB`."""
    fit: int | str | None = None
    """A Mac's memory, such as `16GB`. Planning turns it into `max_size`, or into floats if they fit."""
    experts_only: bool = False
    rules: tuple[str, ...] = ()
    preset: str | None = None
    dequantize: bool = False
    context: int | str | None = None
    """The longest sequence that the folder is made for: tokens, `32k` or `max`. It picks LongRoPE's set."""
    cap_context: bool = False
    adapter: str | Path | None = None
    """`none` leaves aside an adapter that lies beside the weights."""
    model_type: str | None = None
    """The known architecture that a renamed or custom one is treated as."""
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "rules", tuple(self.rules))
        if isinstance(self.adapter, str) and self.adapter.lower() == NO_ADAPTER:
            object.__setattr__(self, "adapter", NO_ADAPTER)
        # The folder's record names these, and is read from other working directories.
        for name in ("calibration",) if self.adapter == NO_ADAPTER else ("adapter", "calibration"):
            if (given := getattr(self, name)) and (path := user_path(given)).exists():
                object.__setattr__(self, name, str(path.resolve()))
        for flag, value, choices in (
            ("--dtype", self.dtype, FLOAT_DTYPES),
            ("--method", self.method, METHODS),
            ("--effort", self.effort, EFFORTS),
            ("--quant-predicate", self.preset, PRESETS),
        ):
            if value is not None and value not in choices:
                raise InputError(f"{flag} cannot be {value}. Choose {', '.join(choices)}.")
        if self.effort is not None:
            object.__setattr__(self, "method", "calibrated")
        if self.context is not None:
            object.__setattr__(self, "context", parse_context(self.context))
        if sum(size is not None for size in (self.bits, self.bpw, self.max_bytes, self.fit)) > 1:
            raise InputError("--bits, --bpw, --max-size and --fit each set the size. Give only one of them.")
        if self.fit is not None:
            parse_memory(self.fit)
        if self.bpw is not None and not 0 < self.bpw < math.inf:
            raise InputError(f"--bpw cannot be {self.bpw}. Give the bits a weight, such as 4.5.")
        if self.mode != "affine" and (self.has_budget or self.preset or self.method != "rtn"):
            raise InputError("Budgets, presets and calibration work in affine mode only. Leave out --mode.")
        if self.preset and self.has_budget:
            raise InputError("A preset fixes the widths that a budget would choose. Give only one of them.")
        if self.calibration is not None and self.method != "calibrated" and not self.has_budget:
            raise InputError("--calibration has no effect here. Add --effort low, or --method calibrated.")
        quantizes = [self.width, *(rule.width for rule in self.parsed_rules)]
        if any(quantizes) and self.dequantize:
            raise InputError("--dequantize writes floats, and the other options quantize. Choose one.")
        if not any(quantizes) and (self.group_size is not None or self.method != "rtn"):
            raise InputError("Nothing would be quantized. Add --bits, --bpw or --max-size.")
        if self.experts_only and not self.width:
            raise InputError("--experts-only needs a size for the experts. Add --bits, --bpw or --max-size.")

    def unquantized(self) -> "Options":
        """The same, without all that chooses widths or rounds."""
        return replace(self, **{name: getattr(Options, name) for name in _ROUNDING})

    def as_flags(self) -> list[str]:
        """The command's flags for the options that differ from their defaults."""
        flags = []
        for option in fields(self):
            value, flag = getattr(self, option.name), flag_of(option.name)
            if value != option.default and not (option.name == "method" and self.effort):
                for each in value if isinstance(value, tuple) else [value]:
                    flags += [flag] if each is True else [flag, str(each)]
        return flags

    @property
    def has_budget(self) -> bool:
        return any(size is not None for size in (self.bpw, self.max_size, self.fit))

    @property
    def max_bytes(self) -> int | None:
        return None if self.max_size is None else parse_size(self.max_size)

    @property
    def width(self) -> Width | None:
        """The width of weights that nothing else decides. A budget or a preset starts from 4 bits."""
        if self.bits is None and self.mode == "affine" and not (self.has_budget or self.preset):
            return None
        bits, group_size = FLOAT_MODES.get(self.mode, (4, DEFAULT_GROUP))
        return Width(
            bits if self.bits is None else self.bits,
            group_size if self.group_size is None else self.group_size,
            self.mode,
        )

    @property
    def parsed_rules(self) -> list[Rule]:
        group_size = self.group_size if self.mode == "affine" else None
        return [parse_rule(rule, group_size or DEFAULT_GROUP) for rule in self.rules]
