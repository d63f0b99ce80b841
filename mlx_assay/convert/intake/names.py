"""Undo what a training tool did to the tensors' names, and drop the tensors that only it used."""

import re
from collections.abc import Callable, Iterator

from mlx_assay.checkpoint import Checkpoint
from mlx_assay.checkpoint.tied import base_prefix, head_name
from mlx_assay.checkpoint.training import is_only_for_training, without_wrappers
from mlx_assay.models.mapping import some_tensors

Fits = Callable[[Checkpoint], bool]
"""Whether a checkpoint's tensors are exactly those of the model that its config describes."""

_DOUBLED = re.compile(r"(?<![^.])((?:model|language_model)\.)\1+")
_PEFT_LEVELS = re.compile(r"\.(base_layer|modules_to_save\.[^.]+)(?=\.)")
# What transformers calls the model under the head.
_BASE_PREFIXES = ("model.", "transformer.", "gpt_neox.", "backbone.")
_WITH_TOWER = ("model.language_model.", "language_model.model.")
_MOST_LEVELS = 6
# DDP around a part of the model. A few families call a part of their own so.
_INNER_WRAPPER = re.compile(r"(?<=\.)module\.")
# Heads for further losses, counters, and scales for a quantized cache. Some families have such a name too.
_PERHAPS_SPARE = re.compile(
    r"^(model\.)?(?!lm_head)(\w+_heads?|(aux|medusa|distill|kd|contrastive)\w*|\w+_loss\w*)\."
    r"|^(step|epoch|iteration|log_temperature)$|attn\.([kv]_proj\.)?(q|k|v|kv|prob)_scale$"
)


def unwrapped(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.is_mlx:
        return checkpoint
    # PEFT keeps the module that one in `modules_to_save` replaced, and never runs it.
    spare = {
        n for n in checkpoint.tensors if is_only_for_training(without_wrappers(n)) or ".original_module." in n
    }
    checkpoint = _without(checkpoint, spare)
    names = {name: _PEFT_LEVELS.sub("", without_wrappers(name)) for name in checkpoint.tensors}
    # Under a doubled base prefix the head has a single one.
    head = head_name(names.values())
    if head and head.startswith("model.") and any(name.startswith("model.model.") for name in names.values()):
        names = {old: new.removeprefix("model.") for old, new in names.items()}
    return _renamed(checkpoint, {old: _DOUBLED.sub(r"\1", new) for old, new in names.items()})


def _without(checkpoint: Checkpoint, spare: set[str]) -> Checkpoint:
    if not spare:
        return checkpoint
    note = f"Only training uses {some_tensors(sorted(spare))}, so that is left out."
    return checkpoint.renamed(lambda name: None if name in spare else name).noting(note)


def with_fitting_names(checkpoint: Checkpoint, fits: Fits) -> Checkpoint:
    """Make the changes that would spoil some families, if the tensors fit only after them."""
    plain = with_base_prefix(checkpoint, fits)
    # Code of its own may well use a tensor that the family lacks.
    is_own = checkpoint.is_mlx or "auto_map" in checkpoint.config or checkpoint.declared is not None
    spare = set() if is_own else set(filter(_PERHAPS_SPARE.search, checkpoint.tensors))
    names = {name: _INNER_WRAPPER.sub("", name) for name in checkpoint.tensors if name not in spare}
    is_same = list(names.values()) == list(checkpoint.tensors)
    if is_same or len(set(names.values())) < len(names) or fits(plain):
        return plain
    changed = with_base_prefix(_renamed(_without(checkpoint, spare), names), fits)
    return changed if fits(changed) else plain


def with_base_prefix(checkpoint: Checkpoint, fits: Fits) -> Checkpoint:
    """The first renaming under which the tensors fit. Without one, the misfit is reported later."""
    prefix, head = base_prefix(checkpoint.tensors), head_name(checkpoint.tensors) or ""
    usual = _WITH_TOWER if checkpoint.config.get("vision_config") else ("model.",)
    # Trying takes as long as planning, so the names that nearly every model has are not tried.
    if prefix is None or checkpoint.is_mlx or (prefix in usual and not head.startswith("model.")):
        return checkpoint
    candidates = (_renamed(checkpoint, names) for names in _renamings(list(checkpoint.tensors), prefix, head))
    return next(filter(fits, candidates), checkpoint)


def _renamings(names: list[str], prefix: str, head: str) -> Iterator[dict[str, str]]:
    levels = prefix.split(".")[:-1]
    outer = [
        "".join(f"{level}." for level in levels[:count])
        for count in range(min(len(levels), _MOST_LEVELS) + 1)
    ]
    bare_head = re.sub(r".*\.(?=lm_head\.|embed_out\.)", "", head)
    candidates = [{name: name.removeprefix(wrapper) for name in names} for wrapper in outer]
    # The last leaves no prefix at all. transformers' own spelling is tried before that.
    bare = [candidates.pop()] if levels else []
    for base in _BASE_PREFIXES:
        inside = {name: base + name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        beside = {
            name: name[len(head) - len(bare_head) :] for name in names if head and _same_module(name, head)
        }
        candidates.append({name: name for name in names} | inside | beside)
    # `AutoModel` saves a tied model's tower with no prefix too.
    candidates.append({name: name if name == head else f"model.{name}" for name in names})
    return (renaming for renaming in (*candidates, *bare) if len(set(renaming.values())) == len(names))


def _same_module(first: str, second: str) -> bool:
    return first.rpartition(".")[0] == second.rpartition(".")[0]


def _renamed(checkpoint: Checkpoint, names: dict[str, str]) -> Checkpoint:
    changed = [old for old, new in names.items() if old != new]
    if not changed:
        return checkpoint
    note = f"The names of {len(changed)} tensors are put right: {changed[0]} is read as {names[changed[0]]}."
    return checkpoint.renamed(names.get).noting(note)
