"""A multi-token prediction head in PyTorch. For most families, transformers leaves it out.

The head joins a token's final state to the next token's embedding, and runs decoder layers on the result
(DeepSeek-V3, arXiv:2412.19437, section 2.2). So it is built as a short model of the same family: its layers
and its norms are transformers' own, and only the joining is ours.
"""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from mlx_assay.checkpoint import Checkpoint, LazyTensor
from mlx_assay.checkpoint.config import with_setting
from mlx_assay.models.layouts import is_draft
from mlx_assay.reference.model import Reference, build_skeleton, open_reference
from mlx_assay.reference.short_model import short_model
from mlx_assay.upstream.transformers.classes import parsed_config
from mlx_assay.upstream.transformers.drafts import head_output, loaded_head


class _Kind(NamedTuple):
    """How a family's head differs from DeepSeek-V3's."""

    in_transformers: bool = False
    """Whether transformers' own head is run, in place of our joining."""
    is_chain: bool = False
    """Whether there is a head for each of `num_mtp_layers`, and not just one."""
    stream_mixers: tuple[str, ...] = ("hyper_connection_mixer",)
    """The decoder's modules, if it has them, that make one state of its streams. The head skips them."""
    hides_first_embedding: bool = False
    """Whether, as mlx-vlm defines it, the head does not see a text's first embedding."""
    undeclared_layers: tuple[str, ...] = ()
    """The kinds of its layers, where transformers has these but declares a head only for a sibling family."""
    model_norm: str | None = None
    """The weight of the model's final norm, where mlx-vlm puts that between the head and the output head."""


_KINDS = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"), _Kind()),
    **dict.fromkeys(("bailing_hybrid", "glm_moe_dsa", "mellum", "nemotron_h"), _Kind()),
    "deepseek_v4": _Kind(stream_mixers=("hc_head", "norm")),
    "glm5_next": _Kind(hides_first_embedding=True),
    "granite_docling": _Kind(is_chain=True),
    "inkling_mm_model": _Kind(in_transformers=True, is_chain=True, model_norm="model.llm.norm.weight"),
    **dict.fromkeys(("qwen4_moe", "qwen4_moe_text"), _Kind(in_transformers=True)),
    **dict.fromkeys(
        ("qwen4_exp", "qwen4_exp_text"), _Kind(in_transformers=True, undeclared_layers=("indexed_attention",))
    ),
}
_OWN_PARTS = {
    "embedding": r"\.(pre_fc_norm_embedding|enorm)\.weight$",
    "hidden": r"\.(pre_fc_norm_hidden|hnorm)\.weight$",
    "projection": r"(^mtp\.fc|\.eh?_proj)\.weight$",
    "stream projection": r"\.h_proj\.weight$",
    "final": r"(^mtp\.(\d+\.)?norm|\.shared_head\.norm|\.final_layernorm|\.post_norm)\.weight$",
}
_ROWS_AT_ONCE = 64


class HeadInputs(NamedTuple):
    """Each is `[1, tokens, hidden size]`."""

    embeddings: np.ndarray
    """Of the token after each position."""
    hidden: np.ndarray
    """The model's state at each position, after its final norm. Several streams lie side by side, unmixed."""


Link = Callable[[Sequence[HeadInputs]], list[np.ndarray]]


def knows_head(checkpoint: Checkpoint) -> bool:
    # A DSpark head drafts a block at once, from the states of several layers. Only mlx-vlm defines one.
    return checkpoint.config["model_type"] in _KINDS and not checkpoint.config.get("dspark_target_layer_ids")


def _kind_of(checkpoint: Checkpoint) -> _Kind:
    return _KINDS[checkpoint.config["model_type"]]


def _chain_length(checkpoint: Checkpoint) -> int:
    if not _kind_of(checkpoint).is_chain:
        return 1
    return parsed_config(checkpoint.config).get_text_config().num_mtp_layers or 1


def head_inputs(model: Reference, texts: Sequence[np.ndarray]) -> list[HeadInputs]:
    """`texts` are token ids. They share one pass through the model."""
    decoder = model.model.get_decoder()
    mixers = _KINDS.get(decoder.config.model_type, _Kind()).stream_mixers

    def run(text: np.ndarray) -> HeadInputs:
        ids = torch.tensor(text[None], device=model.device)
        embeddings = model.model.get_input_embeddings()(ids)
        states = decoder(input_ids=ids[:, :-1], use_cache=False)[0]
        return HeadInputs(embeddings[:, 1:].cpu().numpy(), states.flatten(2).cpu().numpy())

    with ExitStack() as stack:
        for module in (getattr(decoder, name) for name in mixers if hasattr(decoder, name)):
            stack.enter_context(module.register_forward_hook(lambda _, inputs, __: inputs[0]))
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
    if _kind_of(checkpoint).in_transformers:
        return states_by_transformers(checkpoint, inputs)
    return _chained(
        [partial(_joined_states, checkpoint, head) for head in _chained_heads(checkpoint)], inputs
    )


def _chained(links: Sequence[Link], inputs: Sequence[HeadInputs]) -> list[np.ndarray]:
    """Each head of a chain reads the states of the one before, and drafts a token further.

    For each text, their states follow one another along the axis of tokens.
    """
    chain = []
    for link in links:
        chain.append(states := link(inputs))
        inputs = [
            HeadInputs(given.embeddings[:, 1:], own[:, :-1])
            for given, own in zip(inputs, states, strict=True)
        ]
    return [np.concatenate(of_one_text, axis=1) for of_one_text in zip(*chain, strict=True)]


def _chained_heads(checkpoint: Checkpoint) -> Iterator[dict[str, LazyTensor]]:
    """A chain has a head in each of its `mtp.layers`."""
    head = {name: tensor for name, tensor in checkpoint.tensors.items() if is_draft(name, checkpoint.config)}
    if not _kind_of(checkpoint).is_chain:
        yield head
        return
    for link in range(_chain_length(checkpoint)):
        yield {name: tensor for name, tensor in head.items() if name.startswith(f"mtp.layers.{link}.")}


def _joined_states(
    checkpoint: Checkpoint, head: dict[str, LazyTensor], inputs: Sequence[HeadInputs]
) -> list[np.ndarray]:
    names = {name: part for part, ending in _OWN_PARTS.items() for name in head if re.search(ending, name)}
    own = {part: head[name] for name, part in names.items()}
    layers = {name: tensor for name, tensor in head.items() if name not in names}
    short = open_reference(short_model(checkpoint, layers, own["final"]))
    decoder = short.model.get_decoder()
    final_norm = next(module for name, module in decoder.named_children() if "norm" in name)

    def floats(values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values.astype(np.float32), device=short.device)

    def normed(values: np.ndarray, part: str) -> torch.Tensor:
        norm = copy.deepcopy(final_norm)
        norm.weight.data = floats(own[part].read())
        return norm(floats(values))

    def projected(values: torch.Tensor, part: str) -> torch.Tensor:
        return values @ floats(own[part].read()).T

    def run(given: HeadInputs) -> np.ndarray:
        embeddings = given.embeddings.copy()
        if _kind_of(checkpoint).hides_first_embedding:
            embeddings[:, 0] = 0
        embedded = normed(embeddings, "embedding")
        if "stream projection" in own:
            streams = normed(given.hidden.reshape(*embeddings.shape[:2], -1, embeddings.shape[2]), "hidden")
            joined = projected(embedded, "projection")[:, :, None] + projected(streams, "stream projection")
        else:
            joined = projected(torch.cat([embedded, normed(given.hidden, "hidden")], dim=-1), "projection")
        return _decoded(decoder, joined).cpu().numpy()

    # One at a time, since a hook is for one text. The head's few layers load again for each.
    return [short.run([partial(run, given)])[0] for given in inputs]


def _decoded(decoder: torch.nn.Module, joined: torch.Tensor) -> torch.Tensor:
    if joined.ndim == 3:
        return decoder(inputs_embeds=joined, use_cache=False)[0]
    # A decoder starts its streams equal, so these are handed to its first layer.
    with decoder.layers[0].register_forward_pre_hook(lambda _, given: (joined, *given[1:])):
        return decoder(inputs_embeds=joined[:, :, 0], use_cache=False)[0]


def states_by_transformers(checkpoint: Checkpoint, inputs: Sequence[HeadInputs]) -> list[np.ndarray]:
    """As `head_states`, from transformers' own head."""
    kind, depth = _kind_of(checkpoint), _chain_length(checkpoint)
    # Some configs leave out that there is a head, or count it under another name.
    config = with_setting(checkpoint.config, "num_mtp_layers", depth)
    if kind.undeclared_layers:
        config = with_setting(config, "mtp_layer_types", list(kind.undeclared_layers))
    checkpoint = replace(checkpoint, config=config)
    head = loaded_head(
        build_skeleton(checkpoint, None, trust_remote_code=False),
        depth,
        [name for name in checkpoint.tensors if is_draft(name, checkpoint.config)],
        lambda name: torch.tensor(checkpoint.tensors[name].read().astype(np.float32)),
    )
    # An undeclared head is joined as in mlx-vlm, where one norm covers all the streams.
    if kind.undeclared_layers:
        head.layers[0].hnorm.group_size = None

    def link(index: int, texts: Sequence[HeadInputs]) -> list[np.ndarray]:
        return [head_output(head, index, *map(torch.tensor, given)).numpy() for given in texts]

    states = _chained([partial(link, index) for index in range(depth)], inputs)
    if kind.model_norm is None:
        return states
    weight = checkpoint.tensors[kind.model_norm].read().astype(np.float32)
    return [
        weight * own / np.sqrt(np.mean(own**2, -1, keepdims=True) + head.config.rms_norm_eps)
        for own in states
    ]
