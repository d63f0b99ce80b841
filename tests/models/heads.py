"""Tiny models with a multi-token prediction head, under the names that each family's release has."""

import json
import re
from functools import partial

import torch
import transformers
from mlx.utils import tree_flatten
from mlx_vlm.speculative.drafters import get_mtp_splitter
from mlx_vlm.utils import get_model_and_args
from safetensors.torch import load_file, save_file

from mlx_assay.checkpoint.tied import base_prefix
from tests import tiny
from tests.models.every_family import LAYERS, save_family, tiny_config
from tests.models.vision import others

_QWEN = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
_ROPE = {
    "rope_type": "default",
    "partial_rotary_factor": 0.5,
    "mrope_section": [2, 1, 1],
    "rope_theta": 500.0,
}
_NEXT = f"model.layers.{LAYERS}"
_IN_DECODER = f"model.language_model.layers.{LAYERS}"
_ONE = {"num_nextn_predict_layers": 1}


_TOWER = {"hidden_size": 32, "intermediate_size": 64}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 96}
_VIT = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
_MLA = {"num_key_value_heads": 4, "qk_nope_head_dim": 32}
_INKLING = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16}
_INKLING |= {"layer_types": ["hybrid_sliding", "hybrid"] * 2, "unpadded_vocab_size": 320}
_INKLING |= {"sliding_window_size": 32, "rel_extent": 32}
# For a family with a tower: the type of its decoder, the decoder's settings, and the tower's.
WITH_TOWER = {
    "qwen4_exp": (
        "qwen4_exp_text",
        {"rope_parameters": _ROPE, "hc_lowrank": 32, "indexer_n_heads": 2, "indexer_kv_heads": 1}
        | {"indexer_head_dim": 16, "indexer_budget": 256, "indexer_compress_ratio": 4},
        _QWEN_TOWER | {"num_position_embeddings": 16},
    ),
    "glm5_next": (
        "glm5_next_text",
        _MLA
        | {"qk_rope_head_dim": 0, "head_dim": 0, "index_topk": 256}
        | {"layer_types": ["linear_attention", "indexed_attention"] * 2},
        _QWEN_TOWER | {"projection_intermediate_size": 64},
    ),
    "granite_docling": (
        "granite_docling_text",
        {"embedding_multiplier": 3.0},
        _VIT | {"out_hidden_size": 96, "deepstack_visual_indexes": [0]},
    ),
    "inkling_mm_model": (
        "inkling_text",
        _INKLING | {"mlp_layer_types": ["dense", "sparse"] * 2},
        {"n_layers": 2, "patch_size": 4},
    ),
    "inkling2": (
        "inkling2_text",
        _INKLING,
        _VIT | {"intermediate_size": 128, "projection_hidden_dim": 64, "text_hidden_size": 96},
    ),
    "mistral_large4": (
        "mistral_large4_text",
        _MLA | {"kv_source_layers": [0, 1, 2, 3], "indexer_types": ["full"] * 4},
        _VIT | {"model_type": "pixtral", "head_dim": 16},
    ),
}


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
    "qwen4_exp": ({}, {"mtp.layers.0": 3}, None),
    "glm5_next": (_ONE, {_IN_DECODER: 3}, _joined(_IN_DECODER, f"{_IN_DECODER}.shared_head.norm")),
    "granite_docling": (
        {"num_mtp_layers": 2},
        {"mtp.layers.0": 0, "mtp.layers.1": 0},
        tuple(name for k in "01" for name in _joined(f"mtp.layers.{k}", f"mtp.layers.{k}.post_norm")),
    ),
    "deepseek_v4": (_ONE, {"mtp.0": 3}, None),
    "inkling_mm_model": (
        {"num_mtp_layers": 2, "mtp_local_layer_ids": [0]},
        {f"model.mtp.layers.{k}.transformer_block": 0 for k in "01"},
        None,
    ),
    "glm4_moe_lite": (_ONE, {_NEXT: 3}, _joined(_NEXT, f"{_NEXT}.shared_head.norm")),
}


# The file that describes a head, its settings, and how its names begin. Bare names are in a file apart.
DSPARK = {
    "mistral_large4": (
        "params.json",
        {
            "mtp_config": {"n_layers": 1, "depth": 2, "target_activation_layers": "1,3"}
            | {"dspark": {"markov_rank": 32, "head_type": "rnn"}}
        },
        "mtp_dspark.",
    ),
    "inkling2": (
        "config.json",
        {
            "mtp_config": {
                "hidden_size": 96,
                "intermediate_size": 64,
                "num_hidden_layers": 1,
                "block_size": 3,
            }
            | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "markov_rank": 32}
            | {"max_position_embeddings": 512, "sliding_window_size": 32, "rope_theta": 500.0}
            | {"rms_norm_eps": 1e-6, "target_layer_ids": [1, LAYERS], "local_layer_ids": [0]}
            | {"markov_head_type": "rnn_hidden"}
        },
        "",
    ),
    "deepseek_v4": (
        "config.json",
        {"dspark_target_layer_ids": [1, 3], "dspark_block_size": 2, "dspark_markov_rank": 32},
        "mtp.",
    ),
}


def save(folder, model_type):
    settings, layers, own = HEADS[model_type]
    if model_type == "qwen3_5":
        others.save(folder, model_type)
    elif model_type in WITH_TOWER:
        save_with_tower(folder, model_type, **settings)
    elif model_type == "deepseek_v4":
        save_deepseek_v4(folder)
    else:
        save_family(folder, model_type, **{key: json.loads(json.dumps(v)) for key, v in settings.items()})
        tiny.edit_json(folder / "config.json", **{key: settings[key] for key in _ONE if key in settings})
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(5)

    def like(tensor):
        noise = torch.randn(tensor.shape, generator=generator)
        return tensor + 0.1 * noise if tensor.ndim == 1 else noise / tensor.shape[-1] ** 0.5

    joining = _joining(tensors, *own) if own else _OTHER_JOININGS.get(model_type, _streams)(tensors)
    head = {name: like(tensor) for name, tensor in joining.items()}
    for layer, number in layers.items():
        found = (re.fullmatch(rf"(?!.*vis).*\blayers\.{number}\.(.+)", name) for name in tensors)
        # GLM-5-Next's head has one stream, and so no mixing of streams.
        kept = (match for match in found if match and not (model_type == "glm5_next" and "hc" in match[1]))
        head |= {f"{layer}.{match[1]}": like(tensors[match[0]]) for match in kept}
    save_file(tensors | head, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_with_dspark(folder, model_type):
    """Only mlx-vlm defines these heads, so they have its drafter's shapes."""
    (save_deepseek_v4 if model_type == "deepseek_v4" else partial(save_with_tower, model_type=model_type))(
        folder
    )
    file, settings, prefix = DSPARK[model_type]
    if file == "config.json":
        tiny.edit_json(folder / file, **settings)
    else:
        (folder / file).write_text(json.dumps({"mtp": settings["mtp_config"]}))
    config = json.loads((folder / "config.json").read_text())
    splitter = get_mtp_splitter(source_config=config)
    text = config.get("text_config", config) | settings
    own = {"model_type": splitter.output_model_type, "text_config": text} | splitter.extra_config(text)
    definition = get_model_and_args(own)[0]
    drafter = definition.Model(definition.ModelConfig.from_dict(own | {"n_mtp_layers": 2}))
    shapes = {name: value.shape for name, value in tree_flatten(drafter.parameters())}
    generator = torch.Generator().manual_seed(5)
    head = {
        prefix
        + (
            re.sub(r"^markov", "1.markov", name).removeprefix("stages.") if prefix == "mtp." else name
        ): torch.randn(shape, generator=generator) / shape[-1] ** 0.5
        for name, shape in shapes.items()
    }
    if prefix:
        save_file(
            load_file(folder / "model.safetensors") | head, folder / "model.safetensors", {"format": "pt"}
        )
    else:
        save_file(head, folder / "mtp.safetensors", {"format": "pt"})
    return folder


def save_with_tower(folder, model_type, **settings):
    """With no processor, since a head drafts from states alone. `settings` are added to the decoder's."""
    text_type, text, tower = json.loads(json.dumps(WITH_TOWER[model_type]))
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(text_config=tiny_config(text_type, **text).to_dict(), vision_config=tower)
    torch.manual_seed(0)
    tiny.randomize(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    tiny.save_tokenizer(folder)
    saved = json.loads((folder / "config.json").read_text())["text_config"]
    if model_type == "inkling_mm_model":
        # As it was released, and as mlx-vlm reads it.
        saved["dense_intermediate_size"] = saved["intermediate_size"]
        saved["intermediate_size"] = saved.pop("moe_intermediate_size")
    tiny.edit_json(folder / "config.json", text_config=saved | settings)
    return folder


def save_deepseek_v4(folder):
    """As it was released, which is the layout that mlx-vlm reads."""
    released = {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 0, "qk_rope_head_dim": 16}
    sizes = {"head_dim": 32, "num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 32, "index_topk": 512}
    save_family(folder, "deepseek_v4", **released, **sizes)
    tiny.edit_json(folder / "config.json", **released, **_ONE, rope_theta=500.0, rope_parameters=None)
    renames = {
        r"^model\.": "",
        "embed_tokens": "embed",
        r"hc_head\.hc": "hc_head",
        r"attn\.norm": "attn.kv_norm",
    }
    tensors = load_file(folder / "model.safetensors")
    for old, new in renames.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _joining(tensors, *names):
    """Each head has four: two norms, a projection and a final norm."""
    norm = next(
        t for name, t in tensors.items() if re.fullmatch(rf"{base_prefix(tensors)}norm(_f)?\.weight", name)
    )
    projection = torch.empty(len(norm), 2 * len(norm))
    return {f"{name}.weight": projection if index % 4 == 2 else norm for index, name in enumerate(names)}


def _streams(tensors):
    """Qwen4's head projects its two inputs apart, and mixes its streams at the end."""
    mixer = {
        f"mtp.{name[name.index('hyper_') :]}": t for name, t in tensors.items() if "model.hyper_conn" in name
    }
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


def _deepseek_v4(tensors):
    norm = tensors["norm.weight"]
    return (
        {f"mtp.0.{name}": tensor for name, tensor in tensors.items() if name.startswith("hc_head")}
        | {f"mtp.0.{name}.weight": norm for name in ("enorm", "hnorm", "norm")}
        | {f"mtp.0.{name}_proj.weight": torch.empty(len(norm), len(norm)) for name in "eh"}
    )


def _inkling(tensors):
    norm = tensors["model.llm.norm.weight"]
    parts = {"embed_norm": norm, "hidden_norm": norm, "input_proj": torch.empty(len(norm), 2 * len(norm))}
    return {f"model.mtp.layers.{k}.{name}.weight": tensor for k in "01" for name, tensor in parts.items()}


_OTHER_JOININGS = {"deepseek_v4": _deepseek_v4, "inkling_mm_model": _inkling}
