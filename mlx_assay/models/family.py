"""A Family holds all that is particular to an architecture: its MLX model, config, roles and deviations."""

import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import mlx.nn as nn
import numpy as np

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.reader import CONFIG
from mlx_assay.errors import InputError
from mlx_assay.models.config import portable_config
from mlx_assay.transforms import Transform

Role = Literal["tower", "projector", "router", "expert", "attention", "embedding", "head", "other"]

# The first match wins, so that a tower's attention counts as tower.
_ROLE_PATTERNS: dict[Role, str] = {
    "projector": r"(^|\.)(img_projection|multi_modal_projector|mm_projector|connector|merger)(\.|$)",
    "tower": r"(^|\.)(vision_\w+|visual|audio_tower)(\.|$)",
    "router": r"(^|\.)(router(\.|$)|(gate|gate\.(wg|proj|gate_proj)|shared_expert_gate)$)",
    "expert": r"(^|\.)(switch_mlp|switch_glu|experts)(\.|$)",
    "attention": r"(^|\.)\w*(attn|attention)(\.|$)",
    "embedding": r"(^|\.)(\w*embed\w*|wte|wpe)$",
    "head": r"(^|\.)lm_head(\.|$)",
}


class UnknownFamily(InputError):
    def __init__(self, model_type: object) -> None:
        is_named = isinstance(model_type, str)
        self.cause = (
            f"MLX has no definition of the model_type {str(model_type)[:80]!r}."
            if is_named
            else "config.json has no model_type."
        )
        way_out = "Try a newer mlx-lm." if is_named else "Add the one that the model's page gives."
        super().__init__(f"{self.cause} {way_out}")


def is_own_fault(error: Exception) -> bool:
    """Whether our code raised it in a way that no value in a config can cause, such as a misspelt name."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if not frame.f_globals.get("__name__", "").startswith("mlx_assay."):
        return False
    if isinstance(error, AttributeError):
        return not isinstance(error.obj, dict | list | str | int | float | None) or isinstance(
            error.obj, nn.Module
        )
    is_wrong_call = isinstance(error, TypeError) and re.search("(positional|keyword) argument", str(error))
    return bool(is_wrong_call) or isinstance(error, NameError | ImportError)


def role_by_name(path: str) -> Role:
    """The default of the `role` hook. Code that has a Family asks `family.role`."""
    return next((role for role, pattern in _ROLE_PATTERNS.items() if re.search(pattern, path)), "other")


def block_number(path: str) -> int | None:
    """The first number in a module's path, which counts its block in any family."""
    return next((int(part) for part in path.split(".") if part.isdigit()), None)


SMALL_ERROR = 200.0
"""The tolerance of a deviation that moves the logits less than running in bfloat16 does."""


@dataclass(frozen=True)
class Deviation:
    """A known way in which a stock runtime computes something other than PyTorch does.

    Code decides by the fields. `str(deviation)` is the sentence for people, and is never parsed.
    """

    id: str
    """A stable name for the kind of deviation, such as "sliding-window"."""
    runtime: str
    words: str
    """What the runtime does, without the subject: "ignores this model's sliding window"."""
    from_tokens: int = 0
    """Sequences of up to this many tokens are not affected. 0 if every sequence is."""
    tolerance: float | None = None
    """The largest error, as a multiple of the float32 tolerance. None if the error has no bound."""
    chosen: bool = False
    """Whether the user accepted it with `--context`, as the price of LongRoPE's long set."""
    repair: Transform | None = field(default=None, compare=False)
    """A way to write the folder on which the runtime does not depart. `convert` takes it."""

    def __str__(self) -> str:
        length = f" past {self.from_tokens:,} tokens" if self.from_tokens else ""
        size = "" if self.tolerance is None else " (a small error)"
        return f"{self.runtime} {self.words}{length}{size}"


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    build: Callable[[Config], nn.Module]
    """The MLX model for a folder's config, with its weights not yet evaluated.

    It follows mlx-lm's conventions: `sanitize(weights)` maps a source's tensors to its own, and
    `quant_predicate` and `cast_predicate` are honoured where it has them.
    """
    translate_config: Callable[[Checkpoint], Config] = portable_config
    """The config that the folder gets, before quantization and dtype are added."""
    role: Callable[[str], Role] = role_by_name
    """What the module at a path does."""
    reference: Callable[[Checkpoint], Any] | None = None
    """The PyTorch model without its weights, where transformers' own is absent or wrong."""
    runtime: Literal["mlx-lm", "mlx-vlm"] | None = "mlx-lm"
    """The stock package that writes text with the folder."""
    stock_differences: Callable[[Config], Iterable[Deviation | str]] = lambda config: []
    """Each way in which that package departs from PyTorch on a folder's config. Read it with `deviations`.

    A plain sentence stands for a deviation with no figures: it starts at once, and has no bound.
    """
    image_inputs: Callable[[Checkpoint, str, Sequence[Any]], dict[str, np.ndarray]] | None = None
    """For a vision model: `input_ids`, `pixel_values` and the rest, for a user's text and PIL images.

    The MLX model and the PyTorch reference take the same inputs.
    """
    splits: bool = False
    """Whether it can be cut into layer ranges: each layer hands the next one array, and nothing else."""
    shards: bool = False
    """Whether tensor parallel can cut it: it is a `CausalLM` whose projections have the usual names."""
    task: Literal["embedding", "reranking", "speech"] | None = None
    """What the model is for, if that is not to continue a text. `tasks/task.py` describes each."""
    json_files: Callable[[Checkpoint, Config], dict[str, Config]] = lambda checkpoint, config: {
        CONFIG: config
    }
    """The JSON files that are written anew, by name, from the source and the plan's config."""
    weights_file: str | None = None
    """The one file that holds every weight, for a runtime that knows no shards."""

    def deviations(self, config: Config) -> list[Deviation]:
        """How the stock runtime departs from PyTorch on a folder with this config."""
        return [
            found if isinstance(found, Deviation) else self._without_figures(found)
            for found in self.stock_differences(config)
        ]

    def _without_figures(self, sentence: str) -> Deviation:
        runtime = self.runtime or "mlx-lm"
        subject, _, rest = sentence.partition(" ")
        return Deviation("other", runtime, rest if subject == runtime else f"differs: {sentence}")
