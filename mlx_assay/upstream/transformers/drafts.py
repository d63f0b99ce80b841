"""Run transformers' own multi-token prediction head, for the families that it has one for.

`MtpModel.from_pretrained` opens the checkpoint's files itself, and its `forward` returns only tokens. So this
loads the head from our tensors, and calls one layer.
"""

from collections.abc import Callable, Iterable

import torch
from accelerate import init_empty_weights
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_layers import MtpModel

from mlx_assay.upstream.transformers.loading import Conversions


def loaded_head(
    skeleton: torch.nn.Module, depth: int, names: Iterable[str], read: Callable[[str], torch.Tensor]
) -> MtpModel:
    """`skeleton` is the whole model, with no weights. Building a head would overwrite any that it shares."""
    with init_empty_weights(include_buffers=False):
        head = MtpModel(skeleton, depth)
    # A model with a tower confines its decoder's conversions to the decoder's path, where the head is not.
    of_decoder = get_model_conversion_mapping(skeleton.get_decoder(), add_legacy=False)
    conversions = Conversions(head, names, [*head.get_weight_conversions(skeleton), *of_decoder])
    wanted = [name for name, _ in head.layers.named_parameters("layers")]
    head.load_state_dict(conversions.make(wanted, read), strict=False, assign=True)
    return head.eval()


@torch.no_grad()
def head_output(head: MtpModel, layer: int, embeddings: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """The states that a layer drafts from, `[1, tokens, hidden size]`."""
    positions = torch.arange(embeddings.shape[1])[None]
    # Multimodal RoPE takes three positions a token, which are equal in a text.
    if hasattr(head.rotary_emb, "mrope_section"):
        positions = positions[None]
    return head.forward_layer(layer, hidden, positions, None, inputs_embeds=embeddings)
