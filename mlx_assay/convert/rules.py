"""`--rule` and mlx-lm's mixed presets: widths for some modules."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import get_args

from mlx_assay.convert.plan import PlannedTensor
from mlx_assay.errors import InputError
from mlx_assay.models.family import Role, block_number
from mlx_assay.quantize.width import FLOAT_MODES, Width

PRESETS = {"mixed_2_6": (2, 6), "mixed_3_4": (3, 4), "mixed_3_6": (3, 6), "mixed_4_6": (4, 6)}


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


def preset_bits(preset: str, module: str, layers: int) -> int:
    """More bits for the head, and for the value and down projections of the outer and every third layer."""
    low, high = PRESETS[preset]
    layer = block_number(module) or 0
    favoured = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    wide = "lm_head" in module or (favoured and re.search(r"(v|v_a|v_b|down)_proj", module))
    return high if wide else low
