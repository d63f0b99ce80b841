"""Tiny models with a multi-token prediction head, under the names that each family's release has."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.models.every_family import LAYERS, save_family
from tests.models.vision import others

_QWEN = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
_ROPE = {
    "rope_type": "default",
    "partial_rotary_factor": 0.5,
    "mrope_section": [2, 1, 1],
    "rope_theta": 500.0,
}
_NEXT = f"model.layers.{LAYERS}"
_ONE = {"num_nextn_predict_layers": 1}


def _joined(layer, final):
    return f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.eh_proj", final


# The config's settings; for each layer of the head, the model's layer of that kind; the head's own tensors.
HEADS = {
    "qwen3_5": ({}, {"mtp.layers.0": 1}, _QWEN),
    "qwen3_5_text": ({"rope_parameters": _ROPE}, {"mtp.layers.0": 3}, _QWEN),
    "qwen3_5_moe_text": ({"rope_parameters": _ROPE}, {"mtp.layers.0": 3}, _QWEN),
    "qwen3_next": ({}, {"mtp.layers.0": 3}, _QWEN),
    "mellum": (
        _ONE | {"layer_types": ["sliding_attention", "full_attention"] * 2},
        {"mtp.layers.0": 0},
        _QWEN,
    ),
    "nemotron_h": (
        _ONE | {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
        {"mtp.layers.0": 2, "mtp.layers.1": 3},
        _joined("mtp.layers.0", "mtp.layers.1.final_layernorm"),
    ),
    "bailing_hybrid": (_ONE, {_NEXT: 3}, _joined(_NEXT, f"{_NEXT}.final_layernorm")),
    "glm_moe_dsa": (_ONE, {_NEXT: 3}, _joined(_NEXT, f"{_NEXT}.shared_head.norm")),
    "qwen4_moe_text": ({}, {"mtp.layers.0": 3}, None),
    "glm4_moe_lite": (_ONE, {_NEXT: 3}, _joined(_NEXT, f"{_NEXT}.shared_head.norm")),
}


def save(folder, model_type):
    settings, layers, own = HEADS[model_type]
    if model_type == "qwen3_5":
        others.save(folder, model_type)
    else:
        save_family(folder, model_type, **{key: json.loads(json.dumps(v)) for key, v in settings.items()})
        tiny.edit_json(folder / "config.json", **{key: settings[key] for key in _ONE if key in settings})
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(5)

    def like(tensor):
        noise = torch.randn(tensor.shape, generator=generator)
        return tensor + 0.1 * noise if tensor.ndim == 1 else noise / tensor.shape[-1] ** 0.5

    head = {
        name: like(tensor) for name, tensor in (_joining(tensors, *own) if own else _streams(tensors)).items()
    }
    for layer, number in layers.items():
        found = (re.fullmatch(rf".*\.layers\.{number}\.(.+)", name) for name in tensors)
        head |= {f"{layer}.{match[1]}": like(tensors[match[0]]) for match in found if match}
    save_file(tensors | head, folder / "model.safetensors", {"format": "pt"})
    return folder


def _joining(tensors, embedding, hidden, projection, final):
    pattern = r"[a-z_.]*(model|backbone)\.norm(_f)?\.weight"
    norm = next(tensor for name, tensor in tensors.items() if re.fullmatch(pattern, name))
    norms = {f"{name}.weight": norm for name in (embedding, hidden, final)}
    return norms | {f"{projection}.weight": torch.empty(len(norm), 2 * len(norm))}


def _streams(tensors):
    """Qwen4's head projects its two inputs apart, and mixes its streams at the end."""
    mixer = {"mtp." + name.partition(".")[2]: t for name, t in tensors.items() if "model.hyper_conn" in name}
    size, streams = (
        tensors["lm_head.weight"].shape[1],
        len(mixer["mtp.hyper_connection_mixer.hc_norm.weight"]),
    )
    return mixer | {
        "mtp.pre_fc_norm_embedding.weight": torch.zeros(size),
        "mtp.pre_fc_norm_hidden.weight": torch.zeros(streams),
        "mtp.fc_embedding.weight": torch.empty(size, size),
        "mtp.fc_hidden.weight": torch.empty(size, size),
    }
