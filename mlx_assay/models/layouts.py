"""Layouts that transformers opens and a model's `sanitize` does not expect."""

import copy
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain, repeat

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_assay.checkpoint import Checkpoint, Config, LazyTensor
from mlx_assay.models.mapping import MappedTensor, Sanitize

Weights = dict[str, mx.array]
Shapes = dict[str, tuple[int, ...]]

# What older releases stored, and every runtime computes.
_BUFFER = re.compile(
    r"(^|\.)(rotary_emb\.\w+|(original_)?inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask"
    r"|(attn|attention)\.bias|embed_positions|num_batches_tracked)$"
)

# Tried on a name that the model has no place for.
_RENAMES = {
    "bailing_hybrid": {r"\.dense\.": ".o_proj."},
    "gpt_neox": {r"\.lm_head\.": ".embed_out."},
    "kimi_linear": {r"\.block_sparse_moe\.": ".mlp."},
    "nanochat": {
        r"^model\.embed_tokens": "transformer.wte",
        r"^model\.layers": "transformer.h",
        r"self_attn\.([qkv])_proj": r"attn.c_\1",
        r"self_attn\.o_proj": "attn.c_proj",
        r"mlp\.fc1": "mlp.c_fc",
        r"mlp\.fc2": "mlp.c_proj",
    },
    "olmo_hybrid": {
        r"\.attention_layer_norm": ".input_layernorm",
        r"\.feedforward_layer_norm": ".post_attention_layernorm",
    },
}
_FUSED = ".experts.gate_up_proj"


def lenient_sanitize(model: nn.Module, config: Config) -> Sanitize:
    """The model's own `sanitize`, with a place for what it does not know. `config` is the source's."""
    model_type, shapes = config["model_type"], _shapes(model)
    # Some definitions remove their head as they sanitize, and fail if they are asked again.
    untouched = copy.copy(model)
    subjects = chain([model], map(copy.copy, repeat(untouched)))
    # Others multiply by an array of their own, which no other thread could evaluate.
    mx.eval([value for module in model.modules() for key, value in module.items() if key.endswith("_vector")])

    def lenient(weights: Weights) -> Weights:
        subject = next(subjects)
        weights = _unfused(_as_released(weights, model_type, shapes), shapes)
        weights = getattr(subject, "sanitize", dict)(weights)
        weights = {_placed(name, model_type, shapes): weight for name, weight in weights.items()}
        _stack_experts(weights, shapes)
        if (
            config.get("tie_word_embeddings")
            and "lm_head" in subject
            and "model.embed_tokens.weight" in weights
        ):
            weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
        return {
            name: weight for name, weight in weights.items() if name in shapes or not is_unused(name, config)
        }

    return lenient


def is_unused(name: str, config: Config) -> bool:
    """Whether PyTorch's logits do without it too: a buffer, or a layer that drafts further tokens."""
    layer, layers = re.match(r"model\.layers\.(\d{1,6})\.", name), config.get("num_hidden_layers")
    drafts = config.get("num_nextn_predict_layers") or config.get("num_mtp_layers")
    is_draft = bool(drafts and layer and isinstance(layers, int) and int(layer[1]) >= layers)
    return is_draft or bool(_BUFFER.search(name) or re.search(r"(^|\.)mtp(_\w+)?\.", name))


def with_interleaved_codes(weights: dict[str, MappedTensor], source: Checkpoint) -> dict[str, MappedTensor]:
    """gpt-oss interleaves the rows of its gate and up projections, which no list of spans describes."""
    if source.config["model_type"] != "gpt_oss":
        return weights
    return {name: _with_expert_codes(name, weight, source) for name, weight in weights.items()}


def _with_expert_codes(name: str, weight: MappedTensor, checkpoint: Checkpoint) -> MappedTensor:
    source = weight.sources[0]
    packed = checkpoint.packed.get(source)
    if weight.packed or packed is None or packed.decoded is not checkpoint.tensors[source]:
        return weight
    step, first = 2 if source.endswith("gate_up_proj") else 1, int(name.endswith(".up_proj.weight"))

    def rows_of(part: LazyTensor) -> LazyTensor:
        shape = (*weight.shape[:-1], part.shape[-1])
        return LazyTensor.by_rows(
            shape, part.dtype, lambda a, b: part.read_rows(a * step, b * step)[first::step]
        )

    return replace(weight, packed=packed._replace(parts=tuple(map(rows_of, packed.parts))))


def _shapes(model: nn.Module) -> Shapes:
    return {name: array.shape for name, array in tree_flatten(model.parameters())}


def _as_released(weights: Weights, model_type: str, shapes: Shapes) -> Weights:
    """The form in which a family's makers released it, which is all that `sanitize` knows."""
    weights = dict(weights)
    # `AutoModel` saves a tied model with no prefix.
    if "embed_tokens.weight" in weights and "model.embed_tokens.weight" in shapes:
        weights = {f"model.{name}": weight for name, weight in weights.items()}
    for name in list(weights):
        if model_type == "gpt2":
            weights[name.removeprefix("transformer.")] = weights.pop(name)
        elif model_type == "gpt_oss" and name.endswith((_FUSED, ".experts.down_proj")):
            weights[f"{name}.weight"] = weights.pop(name).swapaxes(1, 2)
        elif model_type == "qwen3_vl_moe" and name.endswith((_FUSED, ".experts.down_proj")):
            # Qwen released `[experts, inputs, outputs]`. transformers saves the other order, and tells them
            # apart by shape alone.
            experts, hidden, inner = next(shapes[key] for key in shapes if ".switch_mlp.down_proj." in key)
            saved = (2 * inner, hidden) if name.endswith(_FUSED) else (hidden, inner)
            if weights[name].shape == (experts, *saved):
                weights[name] = weights[name].swapaxes(1, 2)
        elif model_type == "olmo_hybrid" and name.endswith(".q_conv1d.weight"):
            # transformers saves its one convolution in equal thirds, though values are wider than keys.
            names = [name.replace(".q_conv1d", f".{part}_conv1d") for part in "qkv"]
            whole, keys = mx.concatenate([weights[part] for part in names]), shapes[name][0]
            weights.update(zip(names, mx.split(whole, [keys, 2 * keys]), strict=True))
    return weights


def _placed(name: str, model_type: str, shapes: Shapes) -> str:
    renamed = name
    for pattern, replacement in _RENAMES.get(model_type, {}).items():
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
