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

_JOINED_SO = re.compile(
    r"qwen3_5(_moe)?(_text)?|qwen3_next|mellum|nemotron_h|bailing_hybrid|glm_moe_dsa|glm5_next"
    r"|granite_docling|deepseek_v4"
)
_IN_TRANSFORMERS = re.compile(r"qwen4_(moe|exp)(_text)?|inkling_mm_model")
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
    model_type = checkpoint.config["model_type"]
    # A DSpark head drafts a block at once, from the states of several layers. Only mlx-vlm defines one.
    if checkpoint.config.get("dspark_target_layer_ids"):
        return False
    return bool(_IN_TRANSFORMERS.fullmatch(model_type) or _JOINED_SO.fullmatch(model_type))


def head_inputs(model: Reference, texts: Sequence[np.ndarray]) -> list[HeadInputs]:
    """`texts` are token ids. They share one pass through the model."""

    decoder = model.model.get_decoder()

    def run(text: np.ndarray) -> HeadInputs:
        ids = torch.tensor(text[None], device=model.device)
        embeddings = model.model.get_input_embeddings()(ids)
        states = decoder(input_ids=ids[:, :-1], use_cache=False)[0]
        return HeadInputs(embeddings[:, 1:].cpu().numpy(), states.flatten(2).cpu().numpy())

    with ExitStack() as stack:
        for module in _after_streams(decoder):
            stack.enter_context(module.register_forward_hook(lambda _, inputs, __: inputs[0]))
        return model.run([partial(run, text) for text in texts])


def _after_streams(decoder: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules that make one state of a model's streams, if its head reads the streams themselves."""
    if decoder.config.model_type == "deepseek_v4":
        return [decoder.hc_head, decoder.norm]
    return [decoder.hyper_connection_mixer] if hasattr(decoder, "hyper_connection_mixer") else []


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
    if _IN_TRANSFORMERS.fullmatch(checkpoint.config["model_type"]):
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
    """Granite Docling has a head in each of its `mtp.layers`. Other families have one."""
    head = {name: tensor for name, tensor in checkpoint.tensors.items() if is_draft(name, checkpoint.config)}
    if checkpoint.config["model_type"] != "granite_docling":
        yield head
        return
    for link in range(checkpoint.config["text_config"]["num_mtp_layers"]):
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
        # As mlx-vlm defines this head, it does not see a text's first embedding.
        if checkpoint.config["model_type"] == "glm5_next":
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
    is_inkling = checkpoint.config["model_type"] == "inkling_mm_model"
    depth = parsed_config(checkpoint.config).get_text_config().num_mtp_layers or 1 if is_inkling else 1
    # Some configs leave out that there is a head, or count it under another name.
    config = with_setting(checkpoint.config, "num_mtp_layers", depth)
    # transformers has the layers of Qwen4-Exp's head, and declares a head only for its sibling Qwen4-MoE.
    if is_undeclared := config["model_type"].startswith("qwen4_exp"):
        config = with_setting(config, "mtp_layer_types", ["indexed_attention"])
    checkpoint = replace(checkpoint, config=config)
    head = loaded_head(
        build_skeleton(checkpoint, None, trust_remote_code=False),
        depth,
        [name for name in checkpoint.tensors if is_draft(name, checkpoint.config)],
        lambda name: torch.tensor(checkpoint.tensors[name].read().astype(np.float32)),
    )
    # So the joining is mlx-vlm's, in which one norm covers all the streams.
    if is_undeclared:
        head.layers[0].hnorm.group_size = None

    def link(index: int, texts: Sequence[HeadInputs]) -> list[np.ndarray]:
        return [head_output(head, index, *map(torch.tensor, given)).numpy() for given in texts]

    states = _chained([partial(link, index) for index in range(depth)], inputs)
    if not is_inkling:
        return states
    # mlx-vlm puts the model's final norm between these and the output head.
    weight = checkpoint.tensors["model.llm.norm.weight"].read().astype(np.float32)
    return [
        weight * own / np.sqrt(np.mean(own**2, -1, keepdims=True) + head.config.rms_norm_eps)
        for own in states
    ]
