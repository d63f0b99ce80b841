"""Accept every tensor layout that transformers opens.

A model's `sanitize` knows only the layout of its family's first release. The rules here hold for any family.
Those of a single family are in its file under `stock/`.
"""

import copy
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, repeat

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_assay.checkpoint import Checkpoint, Config
from mlx_assay.models.fixes import Shapes, Weights, fixes_for
from mlx_assay.models.mapping import MappedTensor, Sanitize

# What older releases stored, and every runtime computes.
_BUFFER = re.compile(
    r"(^|\.)(rotary_emb\.\w+|(original_)?inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask"
    r"|(attn|attention)\.bias|embed_positions|num_batches_tracked)$"
)

_FUSED = ".experts.gate_up_proj"


def lenient_sanitize(model: nn.Module, config: Config) -> Sanitize:
    """The model's own `sanitize`, extended to the layouts that it does not know. `config` is the source's."""
    fixes, shapes = fixes_for(config["model_type"]), _shapes(model)
    # Some definitions remove their head as they sanitize, and fail if they are asked again.
    untouched = copy.copy(model)
    copies = chain([model], map(copy.copy, repeat(untouched)))
    # Others multiply by an array of their own, which no other thread could evaluate.
    mx.eval([value for module in model.modules() for key, value in module.items() if key.endswith("_vector")])

    def lenient(weights: Weights) -> Weights:
        current = next(copies)
        weights = _unfused(fixes.relayout(_with_prefix(weights, shapes), shapes, config), shapes)
        weights = getattr(current, "sanitize", dict)(weights)
        weights = {_placed(name, fixes.renames, shapes): weight for name, weight in weights.items()}
        _stack_experts(weights, shapes)
        if (
            config.get("tie_word_embeddings")
            and "lm_head" in current
            and "model.embed_tokens.weight" in weights
        ):
            weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
        return {
            name: weight for name, weight in weights.items() if name in shapes or not is_unused(name, config)
        }

    return lenient


def is_unused(name: str, config: Config) -> bool:
    """Whether PyTorch's logits do without it too: a buffer, or a layer that drafts further tokens."""
    return is_draft(name, config) or bool(_BUFFER.search(name))


def is_draft(name: str, config: Config) -> bool:
    """Whether a tensor belongs to a multi-token prediction head, which may be stored as a last layer."""
    if "mtp" in name and re.search(r"(^|\.)mtp(_\w+)?\.", name):
        return True
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    layers = text.get("num_hidden_layers")
    if not (isinstance(layers, int) and (text.get("num_nextn_predict_layers") or text.get("num_mtp_layers"))):
        return False
    layer = re.match(r"(?:(?:model|language_model)\.)+layers\.(\d{1,6})\.", name)
    return layer is not None and int(layer[1]) >= layers


def is_shared_with_draft(name: str) -> bool:
    """Of a head's tensors, the buffers, and the copies of the model's embedding and output head."""
    return bool(_BUFFER.search(name)) or name.endswith((".embed_tokens.weight", ".shared_head.head.weight"))


def stacked_experts(weights: Weights, model: nn.Module) -> Weights:
    """As MLX holds them, whether they come fused or one by one."""
    shapes = _shapes(model)
    weights = dict(_unfused(weights, shapes))
    _stack_experts(weights, shapes)
    return weights


def with_interleaved_codes(weights: dict[str, MappedTensor], source: Checkpoint) -> dict[str, MappedTensor]:
    """Give weights the quantized codes that only their family knows how to find."""
    repack = fixes_for(source.config["model_type"]).repack
    return {name: repack(name, weight, source) for name, weight in weights.items()}


def _shapes(model: nn.Module) -> Shapes:
    return {name: array.shape for name, array in tree_flatten(model.parameters())}


def _with_prefix(weights: Weights, shapes: Shapes) -> Weights:
    """A copy. `AutoModel` saves a tied model with no `model.` before its names, which this restores."""
    if "embed_tokens.weight" in weights and "model.embed_tokens.weight" in shapes:
        return {f"model.{name}": weight for name, weight in weights.items()}
    return dict(weights)


def _placed(name: str, renames: Mapping[str, str], shapes: Shapes) -> str:
    renamed = name
    for pattern, replacement in renames.items():
        renamed = re.sub(pattern, replacement, renamed)
    return renamed if name not in shapes and renamed in shapes else name


def _stack_experts(weights: Weights, shapes: Shapes) -> None:
    """Where a family was released with stacked experts, and is saved with one tensor for each."""
    for name in shapes.keys() - weights.keys():
        if ".switch_mlp." in name and name.replace(".switch_mlp.", ".experts.0.") in weights:
            parts = (name.replace(".switch_mlp.", f".experts.{index}.") for index in range(shapes[name][0]))
            weights[name] = mx.stack([weights.pop(part) for part in parts])


def _unfused(weights: Weights, expected: Collection[str]) -> Weights:
    """Experts as transformers 5 holds them in memory, which trainers that save a state dict write out."""
    blocks = {
        _parent(block): block for name in expected if (block := name.partition(".switch_mlp.")[0]) != name
    }
    moved = {}
    for name in weights:
        if name.endswith(_FUSED) and _parent(block := name.removesuffix(_FUSED)) in blocks:
            moved[block] = blocks[_parent(block)]

    def placed(name: str, weight: mx.array) -> Iterator[tuple[str, mx.array]]:
        block = next(
            (name[: dot.start()] for dot in re.finditer(r"\.", name) if name[: dot.start()] in moved), None
        )
        if block is None:
            yield name, weight
            return
        target = moved[block] + name.removeprefix(block)
        stack = f"{moved[block]}.switch_mlp"
        if name == f"{block}{_FUSED}":
            yield from zip(
                (f"{stack}.gate_proj.weight", f"{stack}.up_proj.weight"),
                mx.split(weight, 2, axis=1),
                strict=True,
            )
        elif name == f"{block}.experts.down_proj":
            yield f"{stack}.down_proj.weight", weight
        else:
            is_router = name in (f"{block}.router.weight", f"{block}.gate.weight") and target not in expected
            routers = (
                f"{moved[block]}.{router}.weight"
                for router in ("gate", "router", "router.layer", "router.gate")
            )
            yield next((router for router in routers if is_router and router in expected), target), weight

    return dict(pair for item in weights.items() for pair in placed(*item)) if moved else weights


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
