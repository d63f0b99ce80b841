"""Choose the transforms that make a stock runtime right over the whole context that a folder declares.

There are three steps: the context that the user asked for, each deviation's repair, and a shorter context
where only long sequences still depart.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import mlx.nn as nn

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.checkpoint.config import CONTEXT_LIMIT, context_length, text_section, with_setting
from mlx_assay.errors import InputError
from mlx_assay.models.decoder_config import LONGROPE_SETS
from mlx_assay.models.family import Deviation
from mlx_assay.models.fixes import fixes_for
from mlx_assay.models.mapping import map_tensors
from mlx_assay.models.registry import family_for, own_families
from mlx_assay.models.rope import rope_settings
from mlx_assay.transforms import Transform
from mlx_assay.transforms.moves import Move
from mlx_assay.transforms.transform import REPAIRED_FROM, moved, original_config, undoing
from mlx_assay.upstream.source_text import transformers_defaults

Takes = Callable[[Transform], bool]
CONTEXT, RIGHT_CONTEXT = "context", "right-context"
"""The ids of the context that the user asked for, and of the one that a deviation leaves."""
_POSITIONS = "max_position_embeddings"


class Repaired(NamedTuple):
    config: Config
    transforms: tuple[Transform, ...] = ()

    @property
    def moves(self) -> tuple[Move, ...]:
        return tuple(move for transform in self.transforms for move in transform.moves)

    def then(self, transform: Transform) -> "Repaired":
        return Repaired(transform.config(self.config), (*self.transforms, transform))


def repaired(
    config: Config, tensors: Collection[str], context: int | None = None, takes: Takes = lambda _: True
) -> Repaired:
    """`config` is the family's translation of the source's. `takes` may decline any repair."""
    result = Repaired(config)
    if context is not None:
        if context > (most := context_length(config)):
            raise InputError(
                f"--context cannot be {context}, since this model has {most}. Give at most that."
            )
        result = result.then(_limited(config, context, f"The folder is made for {context:,} tokens."))

    def applies(repair: Transform) -> bool:
        is_new = all(repair.id != done.id for done in result.transforms)
        return is_new and takes(repair) and any(name.endswith(repair.needs) for name in tensors)

    while mended := next((d for d in _deviations(result.config) if d.repair and applies(d.repair)), None):
        assert mended.repair
        result = result.then(
            replace(mended.repair, words=f"Repaired: {_cause(mended)} {mended.repair.words}")
        )
    limit = _right_context(result.config)
    return result.then(limit) if limit and takes(limit) else result


def _deviations(config: Config) -> list[Deviation]:
    return family_for(config).deviations(config)


def _cause(deviation: Deviation) -> str:
    return f"stock {deviation}."


def _right_context(config: Config) -> Transform | None:
    """Only where it makes the runtime right: one that is wrong from the first token gains nothing by it."""
    left = [found for found in _deviations(config) if found.tolerance is None and not found.chosen]
    first = min(left, key=lambda found: found.from_tokens, default=None)
    if first is None or not 1 < first.from_tokens < context_length(config):
        return None
    words = f"The folder declares a context of {first.from_tokens:,} tokens, since {_cause(first)}"
    # Our own definitions are right past it, so `generate` need not stop there.
    stops = config["model_type"] not in own_families() or CONTEXT_LIMIT in config
    return replace(_limited(config, first.from_tokens, words, stops=stops), id=RIGHT_CONTEXT)


def _limited(config: Config, tokens: int, words: str, *, stops: bool = True) -> Transform:
    """The config for sequences of up to `tokens`. With `stops`, `mlx-assay generate` ends there."""
    section, changed = text_section(config), config
    rope, given = rope_settings(section), section.get("rope_scaling") or {}
    # Runtimes derive some of RoPE's settings from the number of positions. Then it must stay.
    may_lower = _POSITIONS in section
    if rope["type"] == "longrope":
        may_lower &= "short_mscale" in rope
        if tokens <= rope["original_max_position_embeddings"] and "text_config" not in config:
            # mlx-lm always takes the long set, so the short one is written in its place.
            short = {
                f"long_{key}": rope[f"short_{key}"] for key in ("factor", "mscale") if f"short_{key}" in rope
            }
            changed = changed | {
                k: config[k] | short for k in ("rope_scaling", "rope_parameters") if config.get(k)
            }
    elif rope["type"] in ("yarn", "llama3"):
        may_lower &= all(given.get(key) for key in ("factor", "original_max_position_embeddings"))
    if may_lower:
        changed = with_setting(changed, _POSITIONS, tokens)
    if stops or not may_lower or rope["type"] == "dynamic":
        changed = changed | {CONTEXT_LIMIT: tokens}
    return Transform(CONTEXT, words, {key: new for key, new in changed.items() if config.get(key) != new})


def original_context(config: Config) -> int:
    """What `--cap-context` stands for."""
    rope = rope_settings(config)
    if rope["type"] != "longrope":
        raise InputError("--cap-context is for models with LongRoPE, and this has none. Leave it out.")
    return min(rope["original_max_position_embeddings"], context_length(config))


def longrope_choice(config: Config) -> tuple[int, int] | None:
    """The contexts of LongRoPE's short and long set, if the stock runtime holds one and none is chosen."""
    is_open = any(found.id == LONGROPE_SETS and not found.chosen for found in _deviations(config))
    return (original_context(config), context_length(config)) if is_open else None


def retyping(config: Config) -> Transform | None:
    """The change of `model_type` that a source with this config gets if it needs one."""
    return fixes_for(config["model_type"]).repair(transformers_defaults(config["model_type"]) | config)


def moves_in(config: Config) -> tuple[Move, ...]:
    """How the tensors of a folder with this config were moved from its source's layout."""
    if REPAIRED_FROM not in config:
        return ()
    repair = retyping(original_config(config))
    if repair is None or not repair.shows_in(config):
        raise InputError(f"{REPAIRED_FROM} in config.json does not fit this model. Convert the model again.")
    return repair.moves


def unrepaired(checkpoint: Checkpoint) -> Checkpoint:
    """A float folder under its source's `model_type` again. PyTorch computes its function only as that."""
    if REPAIRED_FROM not in checkpoint.config:
        return checkpoint
    back = partial(moved, moves=undoing(moves_in(checkpoint.config)))
    tensors = map_tensors(checkpoint.tensors, nn.Module(), sanitize=back)
    return replace(checkpoint, config=original_config(checkpoint.config), tensors=dict(tensors))
