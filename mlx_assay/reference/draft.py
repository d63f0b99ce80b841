"""A multi-token prediction head in PyTorch. For most families, transformers leaves it out.

The head joins a token's final state to the next token's embedding, and runs decoder layers on the result
(DeepSeek-V3, arXiv:2412.19437, section 2.2). So it is built as a short model of the same family: its layers
and its norms are transformers' own, and only the joining is ours.
"""

import copy
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from mlx_assay.checkpoint import Checkpoint, Config, LazyTensor
from mlx_assay.checkpoint.config import text_section, with_setting
from mlx_assay.checkpoint.tied import base_prefix
from mlx_assay.models.layouts import is_draft, is_shared_with_draft
from mlx_assay.models.text.half import text_half
from mlx_assay.reference.model import Reference, build_skeleton, open_reference
from mlx_assay.upstream.transformers.classes import parsed_config
from mlx_assay.upstream.transformers.drafts import head_output, loaded_head

# Other heads carry several streams of state, or are joined in another way.
_JOINED_SO = re.compile(r"qwen3_5(_moe)?(_text)?|qwen3_next|mellum|nemotron_h|bailing_hybrid|glm_moe_dsa")
_IN_TRANSFORMERS = ("qwen4_moe", "qwen4_moe_text")
_OWN_PARTS = {
    "embedding": r"\.(pre_fc_norm_embedding|enorm)\.weight$",
    "hidden": r"\.(pre_fc_norm_hidden|hnorm)\.weight$",
    "projection": r"(^mtp\.fc|\.eh_proj)\.weight$",
    "final": r"(^mtp\.norm|\.shared_head\.norm|\.final_layernorm)\.weight$",
}
_ROWS_AT_ONCE = 64


class HeadInputs(NamedTuple):
    """Each is `[1, tokens, hidden size]`."""

    embeddings: np.ndarray
    """Of the token after each position."""
    hidden: np.ndarray
    """The model's state at each position, after its final norm. Several streams lie side by side, unmixed."""


def knows_head(checkpoint: Checkpoint) -> bool:
    model_type = checkpoint.config["model_type"]
    return model_type in _IN_TRANSFORMERS or _JOINED_SO.fullmatch(model_type) is not None


def head_inputs(model: Reference, texts: Sequence[np.ndarray]) -> list[HeadInputs]:
    """`texts` are token ids. They share one pass through the model."""

    decoder = model.model.get_decoder()

    def run(text: np.ndarray) -> HeadInputs:
        ids = torch.tensor(text[None], device=model.device)
        embeddings = model.model.get_input_embeddings()(ids)
        states = decoder(input_ids=ids[:, :-1], use_cache=False)[0]
        return HeadInputs(embeddings[:, 1:].cpu().numpy(), states.cpu().numpy())

    with ExitStack() as stack:
        if mixer := getattr(decoder, "hyper_connection_mixer", None):
            stack.enter_context(mixer.register_forward_hook(lambda _, inputs, __: inputs[0]))
        return model.run([partial(run, text) for text in texts])


def best_tokens(model: Reference, states: np.ndarray) -> np.ndarray:
    """The shared head's first choice for each row of `[tokens, hidden size]`."""

    def run() -> np.ndarray:
        head, rows = model.model.get_output_embeddings(), torch.tensor(states, device=model.device)
        with model.loaded(head):
            return (
                torch.cat([head.forward(part).argmax(-1) for part in rows.split(_ROWS_AT_ONCE)]).cpu().numpy()
            )

    return model.run([run])[0]


def head_states(checkpoint: Checkpoint, inputs: Sequence[HeadInputs]) -> list[np.ndarray]:
    """What the source's head gives the shared output head, in float32."""
    if checkpoint.config["model_type"] in _IN_TRANSFORMERS:
        return states_by_transformers(checkpoint, inputs)
    if "text_config" in checkpoint.config:
        checkpoint = text_half(checkpoint)
    head = {name: tensor for name, tensor in checkpoint.tensors.items() if is_draft(name, checkpoint.config)}
    names = {
        part: next(name for name in head if re.search(ending, name)) for part, ending in _OWN_PARTS.items()
    }
    own = {part: head.pop(name) for part, name in names.items()}
    short = open_reference(_short_model(checkpoint, head, own["final"]))
    decoder = short.model.get_decoder()
    final_norm = next(module for name, module in decoder.named_children() if "norm" in name)

    def floats(values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values.astype(np.float32), device=short.device)

    def normed(values: np.ndarray, part: str) -> torch.Tensor:
        norm = copy.deepcopy(final_norm)
        norm.weight.data = floats(own[part].read())
        return norm(floats(values))

    def run(given: HeadInputs) -> np.ndarray:
        joined = torch.cat([normed(given.embeddings, "embedding"), normed(given.hidden, "hidden")], dim=-1)
        projected = joined @ floats(own["projection"].read()).T
        return decoder(inputs_embeds=projected, use_cache=False)[0].cpu().numpy()

    return short.run([partial(run, given) for given in inputs])


def states_by_transformers(checkpoint: Checkpoint, inputs: Sequence[HeadInputs]) -> list[np.ndarray]:
    """As `head_states`, from transformers' own head."""
    # Some configs leave out that there is a head, or count it under another name.
    checkpoint = replace(checkpoint, config=with_setting(checkpoint.config, "num_mtp_layers", 1))
    head = loaded_head(
        build_skeleton(checkpoint, None, trust_remote_code=False),
        [name for name in checkpoint.tensors if is_draft(name, checkpoint.config)],
        lambda name: torch.tensor(checkpoint.tensors[name].read().astype(np.float32)),
    )
    return [head_output(head, *map(torch.tensor, given)).numpy() for given in inputs]


def _short_model(checkpoint: Checkpoint, layers: dict[str, LazyTensor], final: LazyTensor) -> Checkpoint:
    """The model with the head's layers and final norm in place of its own."""
    prefix = base_prefix(checkpoint.tensors) or ""
    tensors = {
        name: final if re.fullmatch(rf"{re.escape(prefix)}norm(_f)?\.weight", name) else tensor
        for name, tensor in checkpoint.tensors.items()
        if "layers." not in name and not is_draft(name, checkpoint.config)
    }
    parts = [(match, layers[name]) for name in layers if (match := re.search(r"layers\.(\d+)\.(.+)", name))]
    numbers = sorted({int(match[1]) for match, _ in parts})
    tensors |= {
        f"{prefix}layers.{numbers.index(int(match[1]))}.{match[2]}": tensor
        for match, tensor in parts
        if not is_shared_with_draft(match.string)
    }
    return replace(
        checkpoint, config=_short_config(text_section(checkpoint.config), len(numbers)), tensors=tensors
    )


def _short_config(config: Config, depth: int) -> Config:
    """A head's layers have attention, and the kind of MLP that the model's last layer has."""
    parsed = parsed_config(config)
    values = parsed.to_dict()
    if kinds := values.get("mtp_layers_block_type"):
        return values | {"layers_block_type": kinds}
    # A list of limits has an entry for the head only if it is longer than the model.
    limits = {key: value for key, value in values.items() if key.endswith("_limit_list") and value}
    per_layer = {key: (*value[parsed.num_hidden_layers :], 0)[0] for key, value in limits.items()}
    per_layer |= {key: values[key][-1] for key in ("mlp_layer_types", "indexer_types") if values.get(key)}
    attention = [kind for kind in values["layer_types"] if kind != "linear_attention"]
    per_layer["layer_types"] = (values.get("mtp_layer_types") or attention or ["full_attention"])[0]
    if "indexer_types" in per_layer:
        per_layer["indexer_types"] = "full"
    values |= {key: [value] * depth for key, value in per_layer.items()}
    return values | {"num_hidden_layers": depth, "mlp_only_layers": [], "decoder_sparse_step": 1}
